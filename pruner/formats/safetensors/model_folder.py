"""A Hugging Face model folder: safetensors weights with their config and tokenizer files."""

import os
import shutil
import warnings
from collections.abc import Collection, Iterator, Mapping
from contextlib import AbstractContextManager
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from pruner.errors import PrunerError, PruningWarning
from pruner.formats.output import check_suffix
from pruner.formats.protocol import Replace
from pruner.formats.safetensors.config import CONFIG, update_json
from pruner.formats.safetensors.file import SafetensorsFile
from pruner.formats.safetensors.header import Shapes
from pruner.formats.safetensors.index import INDEX_SUFFIX, ShardedSafetensors, recount
from pruner.formats.safetensors.sharded import Destinations, Sharded

# The names that loaders look for, in their order.
USUAL_WEIGHTS = tuple(
    stem + suffix
    for stem in ("model", "diffusion_pytorch_model")
    for suffix in (".safetensors", INDEX_SUFFIX)
)

# Where a folder keeps the same model again. A loader might prefer these to the pruned weights.
OTHER_COPIES = (
    *(f"{name}/*" for name in ("checkpoint-*", "coreml", "metal", "onnx", "openvino", "original")),
    *(f"*.{end}" for end in ("bin", "ckpt", "pt", "pth", "gguf", "onnx*", "ot", "tflite")),
    *(f"*.{end}" for end in ("h5", "keras", "msgpack")),
    *(f"*.{end}.index.json" for end in ("bin", "h5", "msgpack")),
)


class ModelFolder(Sharded):
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        entry = _find_weights(folder)
        sharded = entry.name.endswith(INDEX_SUFFIX)
        self.weights = ShardedSafetensors(entry) if sharded else SafetensorsFile(entry)
        self.others = [path for path in _walk(folder) if path not in self.weights.files]
        # Each file counts as well as the folder, since it may be a link to somewhere else.
        super().__init__(self.weights.shards, [folder, *self.weights.files, *self.others], folder)

    def copying(self, destination: Path) -> AbstractContextManager[Destinations]:
        """Write a folder, or the weights alone if `destination` is named like them."""
        if destination.name.lower().endswith((".safetensors", INDEX_SUFFIX)):
            return self.weights.copying(destination)
        check_suffix(destination.name, "")
        destination.mkdir(exist_ok=True)
        left_out = []
        for path in self.others:
            relative = path.relative_to(self.folder)
            if _is_other_copy(relative):
                left_out.append(relative.parts[0] if len(relative.parts) > 2 else str(relative))
            else:
                (destination / relative).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(path, destination / relative)
        if left_out:
            listed = ", ".join(dict.fromkeys(left_out))
            message = f"left out of the output, as they may hold the unpruned weights: {listed}"
            warnings.warn(message, PruningWarning, stacklevel=1)
        return self.weights.copying(destination / self.weights.files[0].name)

    def write_resized(
        self,
        destination: Path,
        shapes: Shapes,
        names: Collection[str],
        replace: Replace,
        config_changes: Mapping[str, Any],
    ) -> None:
        """Write a copy of the folder in which each of `names` holds `replace(name)`.

        Those that are in `shapes` take that new shape. A dotted key of `config_changes`, such as
        "text_config.intermediate_size", reaches a nested config.
        """
        if unfilled := shapes.keys() - set(names):
            raise ValueError(f"{min(unfilled)!r} has a new shape but no new values")
        check_suffix(destination.name, "")  # Without their config, these weights would not load.
        with self.copying(destination) as destinations:
            for shard, path in destinations.items():
                shard.write_copy(path, names, replace, shapes)
        if isinstance(self.weights, ShardedSafetensors):
            recount(destination / self.weights.index.name, self.shards, shapes)
        if config_changes:
            update_json(destination / CONFIG, config_changes)


def _find_weights(folder: Path) -> Path:
    for pattern in (*USUAL_WEIGHTS, f"[!.]*{INDEX_SUFFIX}", "[!.]*.safetensors"):
        found = sorted(folder.glob(pattern))
        if len(found) > 1:
            listed = ", ".join(path.name for path in found)
            raise PrunerError(f"{folder} holds several checkpoints; name one of them: {listed}")
        if found:
            return found[0]
    raise PrunerError(f"{folder} holds no safetensors weights")


def _walk(folder: Path) -> Iterator[Path]:
    """Every file, except in hidden folders such as `.git`, which hold the dense weights too."""
    for parent, subfolders, names in os.walk(folder, followlinks=True):
        subfolders[:] = sorted(name for name in subfolders if not name.startswith("."))
        yield from filter(Path.is_file, (Path(parent, name) for name in sorted(names)))


def _is_other_copy(relative: Path) -> bool:
    if relative == Path("training_args.bin"):
        return False
    # Safetensors in a subfolder are another part of the model, such as a projection head.
    if len(relative.parts) == 1 and relative.name.endswith((".safetensors", INDEX_SUFFIX)):
        return True
    return any(fnmatch(relative.as_posix(), pattern) for pattern in OTHER_COPIES)
