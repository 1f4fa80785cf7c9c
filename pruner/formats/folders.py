"""Copies what lies around the weights in a model's folder."""

import shutil
from collections.abc import Collection
from pathlib import Path


def copy_folder(source: Path, destination: Path, *, leaving_out: Collection[Path]) -> None:
    """Copy contents but not permissions, so that a read-only input gives a writable output.

    Hidden folders are left out, since `.git` holds the dense weights too.
    """
    destination.mkdir()
    for path in source.iterdir():
        if path in leaving_out:
            continue
        if path.is_file():
            shutil.copyfile(path, destination / path.name)
        elif path.is_dir() and not path.name.startswith("."):
            copy_folder(path, destination / path.name, leaving_out=leaving_out)
