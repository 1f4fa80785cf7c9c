"""The hidden folders in which outputs are written before they are published."""

import hashlib
import os
import shutil
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from pruner.errors import PrunerError, PruningWarning

_PARTIAL = ".pruner-partial-"
_UNFINISHED = ".pruner-unfinished-"


@contextmanager
def temporary_staging(target: Path) -> Iterator[Path]:
    """Make a folder that is locked while in use, and clear those that killed runs left."""
    parent = _existing_parent(target)
    for mark in parent.glob(f"{_PARTIAL}*/new"):
        with suppress(OSError), FileLock(mark.with_name("lock"), timeout=0):
            shutil.rmtree(mark.parent)
    staging = Path(tempfile.mkdtemp(prefix=_PARTIAL, dir=parent))
    try:
        with FileLock(staging / "lock"):
            yield staging
    finally:
        shutil.rmtree(staging, ignore_errors=True)


@contextmanager
def resumable_staging(target: Path, key: str) -> Iterator[Path]:
    """Make the folder of this `target` and `key`, or find the one that a failed run left.

    It outlives a failure if there is anything in its `journal`.
    """
    prefix = f"{_UNFINISHED}{_digest(os.fsencode(target))}-"
    name = prefix + _digest(key.encode())
    # The target's folder may have been made since.
    found = [path for parent in target.parents for path in parent.glob(f"{prefix}*")]
    staging = next((path for path in found if path.name == name), _existing_parent(target) / name)
    with ExitStack() as locks:
        for folder in dict.fromkeys([*found, staging]):
            folder.mkdir(exist_ok=True)
            try:
                locks.enter_context(FileLock(folder / "lock", timeout=0))
            except Timeout:
                raise PrunerError(f"another run is writing {target}") from None
        for outdated in set(found) - {staging}:
            shutil.rmtree(outdated)
        try:
            yield staging
        except BaseException:
            if any(staging.glob("journal/*")):
                message = f"finished work is kept in {staging}; run this again to resume"
                warnings.warn(message, PruningWarning, stacklevel=1)
            else:
                shutil.rmtree(staging, ignore_errors=True)
            raise
    shutil.rmtree(staging, ignore_errors=True)


def journal_folder(staged: Path) -> Path:
    """Where the writer of `staged` may note its progress. Nothing in it is published."""
    return staged.parent.with_name("journal")


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _existing_parent(target: Path) -> Path:
    return next(filter(Path.exists, target.parents))


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]
