"""Lists and copies the other files of a model's folder, such as its config and tokenizer."""

import os
import shutil
from collections.abc import Collection, Iterable, Iterator
from fnmatch import fnmatchcase
from pathlib import Path, PureWindowsPath

from pruner.errors import first_few, warn

# Where a folder keeps the whole model again, or its scores. A loader might prefer such a copy to
# the pruned weights.
EXPORTS = (
    *(f"{name}/*" for name in ("checkpoint-*", "global_step*", "original", "*.mlpackage")),
    *(f"{name}/*" for name in ("coreml", "metal", "onnx", "openvino")),
    *(f"*.{end}" for end in ("ckpt", "ckpt.*", "engine", "gguf", "mlmodel", "onnx*", "ort", "ot")),
    *("*.pte", "*.tflite", "*openvino_model*", "*_results.json"),
)
_WEIGHTS = ("*.h5", "*.keras", "*.pt", "*.pth", "*.safetensors", "*model*.bin")


def files_in(folder: Path, _ancestors: tuple[Path, ...] = ()) -> Iterator[Path]:
    """Yield every file, except those in hidden folders: `.git` would hold the dense weights.

    Links are followed, unless they lead back to a folder that holds them.
    """
    ancestors = (*_ancestors, folder.resolve())
    paths = sorted(folder.iterdir())
    yield from filter(Path.is_file, paths)
    for path in filter(Path.is_dir, paths):
        leads_back = any(ancestor.is_relative_to(path.resolve()) for ancestor in ancestors)
        if os.access(path, os.R_OK) and not (leads_back or path.name.startswith(".")):
            yield from files_in(path, ancestors)


def without_exports(folder: Path, files: Collection[Path]) -> list[Path]:
    """Return `files` without the exported copies of the model that is in `folder`."""
    root = folder.resolve()
    saved_models = {path.parent for path in files if path.name == "saved_model.pb"}
    has_assets = folder in saved_models or any(folder.glob("model.weights.*"))

    def is_export(path: Path) -> bool:
        if has_assets and path.is_relative_to(folder / "assets"):
            return False  # The model reads these.
        places = [path.relative_to(folder).as_posix()]
        if path.resolve().is_relative_to(root):  # A link such as `latest` may lead to an export.
            places.append(path.resolve().relative_to(root).as_posix())
        is_in_saved_model = not (saved_models - {folder}).isdisjoint(path.parents)
        return is_in_saved_model or any(matches(place, EXPORTS) for place in places)

    return [path for path in files if not is_export(path)]


def copy_files(
    paths: Collection[Path], source: Path, destination: Path, copies: Collection[Path] = ()
) -> None:
    """Copy files, except for exports of the model and any other `copies` of its weights.

    Permissions are not copied, so that a read-only input gives a writable output.
    """
    left_out = {*paths, *copies} - {*without_exports(source, paths)}
    warn_of_left_out(source, left_out, "they may hold the unpruned weights or their scores")
    paths = [path for path in paths if path not in left_out]
    destination.mkdir(exist_ok=True)
    for path in paths:
        copy = destination / path.relative_to(source)
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, copy)
    if weights := [path for path in paths if any(map(path.match, _WEIGHTS))]:
        listed = first_few([path.relative_to(source).as_posix() for path in sorted(weights)], 5)
        warn(
            f"copied without pruning, as they lie outside the main weights: {listed}. "
            "To prune such a file, give it as an input of its own"
        )


def warn_of_left_out(folder: Path, files: Iterable[Path], reason: str) -> None:
    paths = sorted((path.relative_to(folder) for path in files), key=lambda p: (len(p.parts), p))
    if listed := ", ".join({p.parts[0] if len(p.parts) > 2 else str(p): None for p in paths}):
        warn(f"left out of the output, as {reason}: {listed}")


def matches(name: str, patterns: Iterable[str]) -> bool:
    """Return whether `name`, in any letter case, matches one of some lower-case patterns."""
    return any(fnmatchcase(name.lower(), pattern) for pattern in patterns)


def is_plain_name(name: str) -> bool:
    """Return whether `name` is a file name without a path, on Windows as well."""
    return name not in ("", "..") and "\0" not in name and PureWindowsPath(name).name == name


def bytes_in(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
