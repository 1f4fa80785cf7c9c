"""The folder in which jobs are kept. docs/jobs.md describes its format."""

import json
import logging
import shutil
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from uuid import uuid4

from filelock import FileLock, Timeout

from pruner.api.jobs.records import RECIPE, RECORD, RESULT, UPLOADS, JobRecord
from pruner.errors import PrunerError
from pruner.formats.staging import sync
from pruner.recipes.paths import user_path

VERSION = 1
_VERSION_FILE, _LOCK = "pruner-jobs.json", "pruner-jobs.lock"
_TEMPORARY, _ATTEMPT = ".pruner-temporary-", "attempt-"

logger = logging.getLogger(__name__)


class JobStore:
    """Holds the folder's lock. A job appears, changes and disappears by one rename each."""

    def __init__(self, folder: Path) -> None:
        self.folder = user_path(folder).resolve()
        self._lock = FileLock(self.folder / _LOCK, timeout=0, thread_local=False)
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            self._lock.acquire()
            self._check_version()
        except Timeout:
            raise PrunerError(f"another server keeps its jobs in {folder}") from None
        except OSError as error:
            raise PrunerError(f"jobs cannot be kept in {folder}: {error}") from None
        for path in self.folder.glob(f"{_TEMPORARY}*"):
            shutil.rmtree(path, ignore_errors=True)

    def close(self) -> None:
        self._lock.release()

    def records(self) -> Iterator[JobRecord]:
        for path in self.folder.glob(f"[!.]*/{RECORD}"):
            try:
                record = JobRecord.model_validate_json(path.read_bytes())
                yield record.model_copy(update={"id": path.parent.name})
            except (OSError, ValueError) as error:
                logger.warning("%s is left out, as it cannot be read: %s", path, error)

    def temporary_path(self) -> Path:
        """Return an unused path for a folder that the next start of a server would remove."""
        return self.folder / f"{_TEMPORARY}{uuid4().hex}"

    def attempt_path(self, job_id: str) -> Path:
        """Return an unused path. On Ray, a killed server's worker may still be writing the last."""
        return self.folder / job_id / f"{_ATTEMPT}{uuid4().hex}"

    def was_running(self, job_id: str) -> bool:
        return any((self.folder / job_id).glob(f"{_ATTEMPT}*"))

    def add(self, record: JobRecord, uploaded: Path) -> None:
        """Make a job of a temporary folder that holds its recipe and its uploads."""
        _write(uploaded / RECORD, record.model_dump_json())
        uploaded.rename(self.folder / record.id)
        sync(self.folder)

    def save(self, record: JobRecord) -> None:
        _write(self.folder / record.id / RECORD, record.model_dump_json())

    def clean(self, record: JobRecord) -> None:
        """Remove what a job in this state does not need."""
        needed = {"succeeded": [RESULT], "failed": []}.get(record.state, [UPLOADS])
        for path in (self.folder / record.id).glob("*"):
            if path.name not in (RECORD, RECIPE, *needed):
                shutil.rmtree(path, ignore_errors=True)

    def remove(self, job_id: str) -> None:
        path = self.folder / job_id
        with suppress(OSError):  # On a full disk, even a rename can fail.
            path = path.rename(self.temporary_path())
        shutil.rmtree(path, ignore_errors=True)

    def _check_version(self) -> None:
        path = self.folder / _VERSION_FILE
        if not path.exists():
            _write(path, json.dumps({"version": VERSION}))
        try:
            version = json.loads(path.read_bytes())["version"]
        except (ValueError, LookupError, TypeError):
            raise PrunerError(f"{path} is damaged") from None
        if version != VERSION:
            raise PrunerError(
                f"{self.folder} holds jobs in version {version} of the format, and this release "
                f"reads version {VERSION}; upgrade pruner, or choose another folder"
            )


def sync_tree(folder: Path) -> None:
    """Wait until a folder and all that it holds is on the disk."""
    for path in (*folder.rglob("*"), folder):
        sync(path)


def _write(path: Path, text: str) -> None:
    draft = path.with_suffix(".draft")
    draft.write_text(text + "\n", "utf-8")
    sync(draft)
    draft.replace(path)
    sync(path.parent)
