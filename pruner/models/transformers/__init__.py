"""Hugging Face models, which are loaded by transformers and run by torch."""

from importlib.util import find_spec

from pruner.errors import PrunerError

if not (find_spec("torch") and find_spec("transformers")):
    raise PrunerError(
        "running a Hugging Face model needs the `hf` extra; in the project's folder, run: "
        "pip install '.[hf]'"
    )
