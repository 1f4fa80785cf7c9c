"""Lists and copies the other files of a model's folder, such as its config and tokenizer."""

import os
import shutil
from collections.abc import Collection, Iterator
from pathlib import Path, PureWindowsPath

from pruner.errors import first_few, warn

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


def copy_files(paths: Collection[Path], source: Path, destination: Path) -> None:
    """Copy contents but not permissions, so that a read-only input gives a writable output."""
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


def is_plain_name(name: str) -> bool:
    """Return whether `name` is a file name without a path, on Windows as well."""
    return name not in ("", "..") and "\0" not in name and PureWindowsPath(name).name == name


def bytes_in(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
