"""Makes the hidden folders in which outputs are written before they are renamed into place."""

import errno
import hashlib
import os
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from uuid import uuid4

from filelock import FileLock, Timeout

from pruner.errors import PrunerError, warn

_PARTIAL = ".pruner-partial-"
_UNFINISHED = ".pruner-unfinished-"


@contextmanager
def temporary_staging(target: Path) -> Iterator[Path]:
    """Make a staging folder that is locked while in use, and delete those of killed runs."""
    parent = existing_parent(target)
    for mark in parent.glob(f"{_PARTIAL}*/new"):
        with suppress(OSError):
            with FileLock(mark.with_name("lock"), timeout=0):
                pass  # Windows cannot delete a lock that is held.
            shutil.rmtree(mark.parent)
    # Not `mkdtemp`: on Windows, the output would inherit its owner-only permissions.
    staging = parent / f"{_PARTIAL}{uuid4().hex}"
    staging.mkdir()
    try:
        with FileLock(staging / "lock"):
            yield staging
    finally:
        shutil.rmtree(staging, ignore_errors=True)


@contextmanager
def resumable_staging(target: Path, key: str) -> Iterator[Path]:
    """Make the staging folder for this `target` and `key`, or reuse the one of a failed run.

    If the block fails, the folder is kept, provided that its `journal` records some finished work.
    """
    prefix = f"{_UNFINISHED}{_digest(os.fsencode(target))}-"
    name = prefix + _digest(key.encode())
    # The target's folder may have been made since.
    found = [path for parent in target.parents for path in parent.glob(f"{prefix}*")]
    staging = next((path for path in found if path.name == name), existing_parent(target) / name)
    outdated = set(found) - {staging}
    to_delete: set[Path] = set()
    try:
        with ExitStack() as locks:
            for folder in (*outdated, staging):
                folder.mkdir(exist_ok=True)
                try:
                    locks.enter_context(FileLock(folder / "lock", timeout=0))
                except Timeout:
                    raise PrunerError(f"another run is writing {target}") from None
            to_delete = {*outdated, staging}
            for folder in outdated:
                shutil.rmtree(folder, ignore_errors=True)
            try:
                yield staging
            except BaseException:
                if any(staging.glob("journal/*")):
                    to_delete.remove(staging)
                    warn(f"finished work is kept in {staging}; run this again to resume")
                raise
    finally:
        for folder in to_delete:  # Only now, since Windows cannot delete a lock that is held.
            shutil.rmtree(folder, ignore_errors=True)


def journal_folder(staged: Path) -> Path:
    """Return the folder for records of progress on `staged`. Nothing in it is published."""
    return staged.parent.with_name("journal")


def sync(path: Path) -> None:
    """Wait until a file, or a folder's list of names, is on the disk."""
    is_folder = path.is_dir()
    try:
        # Windows syncs only a file that is open for writing.
        descriptor = os.open(path, os.O_RDONLY if is_folder else os.O_RDWR)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        # Windows cannot open a folder, and some network file systems cannot sync one.
        if not (is_folder and error.errno in (errno.EACCES, errno.EINVAL)):
            raise


def existing_parent(target: Path) -> Path:
    return next(filter(Path.exists, target.parents))


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]
