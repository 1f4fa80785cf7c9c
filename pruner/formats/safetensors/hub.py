"""Models on the Hugging Face Hub, fetched into its client's usual cache."""

import glob
import re
from collections.abc import Iterable
from pathlib import Path

import huggingface_hub

from pruner.errors import PrunerError
from pruner.formats.safetensors.index import INDEX_SUFFIX, read_weight_map
from pruner.formats.safetensors.model_folder import OTHER_COPIES, USUAL_WEIGHTS

_ADDRESS = re.compile(r"hf://(?P<repository>[\w.-]+(/[\w.-]+)?)(@(?P<revision>.+?))?/?")
_SUPPORTING_FILES = (
    *(f"*.{end}" for end in ("codes", "jinja", "json", "md", "model", "py", "spm", "tiktoken")),
    *("*.txt", "*.yaml", "LICEN[CS]E*", "NOTICE*"),
)


def download(address: str) -> Path:
    """Fetch one copy of the weights with its config and tokenizer, and return their folder."""
    match = _ADDRESS.fullmatch(address)
    if not match:
        raise PrunerError(f"{address!r} is not of the form hf://org/name or hf://org/name@revision")

    def fetch(patterns: Iterable[str], revision: str | None, *ignored: str) -> Path:
        try:
            folder = huggingface_hub.snapshot_download(
                match["repository"],
                revision=revision,
                allow_patterns=list(patterns),
                ignore_patterns=[*OTHER_COPIES, *ignored],
            )
        except Exception as error:  # The client passes on its HTTP library's errors as well.
            raise PrunerError(f"{address} could not be fetched: {error}") from error
        return Path(folder)

    folder = fetch([*_SUPPORTING_FILES, *USUAL_WEIGHTS], match["revision"])
    commit = folder.name
    weights = _weight_files(folder)
    if not weights:  # Perhaps they have an unusual name.
        weights = _weight_files(fetch(["*.safetensors"], commit, "*/*"))
    if not weights:
        raise PrunerError(
            f"{address} has no safetensors weights in its top folder. Pickle-based weights, such "
            "as pytorch_model.bin, can run code and are never fetched: convert them first"
        )
    # Subfolders hold other parts of the model, if it has any.
    return fetch([*map(glob.escape, weights), "*/*.safetensors"], commit)


def _weight_files(folder: Path) -> set[str]:
    if index := min(folder.glob(f"*{INDEX_SUFFIX}"), default=None):
        return set(read_weight_map(index).values())
    return {path.name for path in folder.glob("*.safetensors")}
