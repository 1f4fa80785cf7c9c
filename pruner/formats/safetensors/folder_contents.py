"""Tells a Hugging Face folder's weights from the other copies of the model that it may hold."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from pruner.errors import PrunerError
from pruner.formats import PICKLE_SUFFIXES
from pruner.formats.folders import is_plain_name, matches
from pruner.formats.safetensors.config import CONFIG
from pruner.formats.safetensors.index import INDEX_NAME

# The names that loaders look for, in their order.
USUAL_WEIGHTS = tuple(
    stem + suffix
    for stem in ("model", "diffusion_pytorch_model")
    for suffix in (".safetensors", ".safetensors.index.json")
)
_UNUSUAL_WEIGHTS = ("[!.]*.safetensors.index.json", "[!.]*.safetensors.*json", "[!.]*.safetensors")
# These kinds of file also hold heads, adapters and vocabularies, which the model needs.
_TENSOR_SUFFIXES = {*PICKLE_SUFFIXES, ".h5", ".keras", ".msgpack", ".npz", ".safetensors"}
_WHOLE_MODEL_NAMES = (
    *(f"{stem}.*" for stem in ("model", "consolidated", "optimizer")),
    *(f"*{stem}_model.*" for stem in ("flax", "openvino", "pytorch", "tf")),
    *("*-of-*", "*.index.*json"),
)
_ADAPTER_FILES = (
    *("adapter_config.json", "adapter_model.*", "pytorch_adapter.*"),
    *(f"*lora*{suffix}" for suffix in _TENSOR_SUFFIXES),
)
_SHARE_OF_A_COPY = 1 / 4  # An 8-bit copy of float32 weights has a quarter of their size.


def is_weights(name: str) -> bool:
    return name.lower().endswith(".safetensors") or INDEX_NAME.fullmatch(name) is not None


def named_weights(config: Mapping[str, Any]) -> str | None:
    """Return the weights file that the config names in place of the usual ones, if any."""
    name = config.get("transformers_weights")
    if name is None:
        return None
    if not (
        isinstance(name, str) and is_weights(name) and all(map(is_plain_name, name.split("/")))
    ):
        raise PrunerError(
            f"`transformers_weights` in {CONFIG} is {name!r}, "
            "which is not a safetensors file or index inside the model's folder"
        )
    return name


def find_weights(folder: Path, config: Mapping[str, Any]) -> Path | None:
    """Return the file or the index that a loader would open."""
    if name := named_weights(config):
        if not (folder / name).is_file():
            raise PrunerError(f"{folder / CONFIG} names the weights {name!r}, which are missing")
        return folder / name
    for pattern in (*USUAL_WEIGHTS, *_UNUSUAL_WEIGHTS):
        found = sorted(path for path in folder.glob(pattern) if is_weights(path.name))
        if len(found) > 1:
            listed = ", ".join(path.name for path in found)
            raise PrunerError(f"{folder} holds several checkpoints; name one of them: {listed}")
        if found:
            return found[0]
    return None


def other_copies(folder: Path, others: Iterable[Path], weights: Sequence[Path]) -> list[Path]:
    """Return those of `others` that may hold the same model as `weights`, unpruned."""
    real_weights = {path.resolve() for path in weights}
    size = sum(path.stat().st_size for path in weights)

    def is_copy(path: Path) -> bool:
        if path.resolve() in real_weights:
            return True
        if _TENSOR_SUFFIXES.isdisjoint(path.suffixes) or path.name == "training_args.bin":
            return False
        whole = matches(path.name, _WHOLE_MODEL_NAMES)
        if path.parent in (folder, weights[0].parent):
            return whole or path.stat().st_size >= _SHARE_OF_A_COPY * size
        # A subfolder is another part of the model, which needs its weights in one format.
        return whole and not is_weights(path.name) and any(path.parent.glob("*.safetensors"))

    return list(filter(is_copy, others))


def adapters_among(folder: Path, files: Collection[Path], *, renumbered: bool) -> list[Path]:
    """Return the files of adapters, which fit the model only at its present widths and depth.

    A speech model's `adapter.LANGUAGE` files still fit, unless its layers are `renumbered`, because
    the adapters' own width is never cut.
    """
    adapter_folders = {path.parent for path in files if path.name == "adapter_config.json"}
    patterns = (*_ADAPTER_FILES, *(["adapter.*"] if renumbered else []))
    return [
        path
        for path in files
        if matches(path.name, patterns) or not (adapter_folders - {folder}).isdisjoint(path.parents)
    ]
