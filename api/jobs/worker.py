"""The process that runs one attempt at a job, as `pruner prune` would among the job's uploads."""

import os
import re
import shutil
import sys
import tempfile
import threading
import traceback
import warnings
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from pruner.api.archives import zip_chunks
from pruner.api.jobs.recipes import check_recipe
from pruner.api.jobs.records import (
    OUTPUT,
    PAGE,
    RECIPE,
    REPORT,
    RESULT,
    UPLOADS,
    Attempt,
    JobStatus,
    rewrite_messages,
)
from pruner.api.jobs.sandbox import confine, software_folders
from pruner.api.jobs.store import sync_tree
from pruner.errors import PrunerError, PruningWarning, RecipeError
from pruner.formats import HUB_SCHEME, locate
from pruner.recipes.paths import user_path
from pruner.recipes.recipe import Recipe
from pruner.reporting.html import as_html
from pruner.workflows.checkpoint import prune_checkpoint
from pruner.workflows.process import infrequent_garbage_collection, set_tensorflow_defaults

# Libraries write their settings, caches and temporary files wherever these point.
_HOME_VARIABLES = ("HOME", "KERAS_HOME", "TMPDIR", "XDG_CACHE_HOME")


class Worker:
    def __init__(self, attempt: Attempt, connection: Connection) -> None:
        self._attempt, self._connection = attempt, connection
        self._job = attempt.folder.parent
        self._outputs, self._result = attempt.folder / "outputs", attempt.folder / RESULT
        self._status, self._lock = JobStatus(state="running"), threading.Lock()
        folders = [self._job / UPLOADS, self._outputs, attempt.folder, self._job, self._job.parent]
        folders += [user_path("~"), *software_folders()]
        self._public_names = dict.fromkeys(map(str, folders), "")
        """What a message shows in place of each of the server's folders."""

    def run(self) -> None:
        warnings.simplefilter("always", PruningWarning)
        warnings.showwarning = lambda message, *_, **__: self._warn(str(message))
        try:
            self._prune()
        except Exception as error:
            self._send(state="failed", error=self._without_paths(_describe(error)))
        else:
            self._send(state="succeeded")

    def _prune(self) -> None:
        os.chdir(self._job)
        recipe = Recipe.from_yaml(RECIPE)
        # Checked again, since the server may have been restarted with other flags.
        check_recipe(recipe, allow_hub=self._attempt.allow_hub, dry_run=self._attempt.dry_run)
        os.chdir(UPLOADS)
        source = self._fetch_and_confine(str(recipe.input))
        output = recipe.output and f"{self._outputs}/{recipe.output}"
        report = prune_checkpoint(
            source, output, recipe, dry_run=self._attempt.dry_run, progress=self._progress
        )
        report = rewrite_messages(report, self._without_paths)
        self._result.mkdir()
        (self._result / REPORT).write_text(report.model_dump_json(), "utf-8")
        (self._result / PAGE).write_text(as_html(report), "utf-8")
        if output and not self._attempt.dry_run:
            self._store_output(Path(output).resolve())
        sync_tree(self._result)

    def _fetch_and_confine(self, location: str) -> str:
        """Download a model from the Hub, and then give up the network and all other files."""
        readable = [self._job / UPLOADS]
        if location.startswith(HUB_SCHEME):
            self._progress(0, 0, "Downloading")
            path = locate(location)
            self._public_names[str(path)], location = location, str(path)
            readable += (path if path.is_dir() else path.parent).rglob("*")  # Links into a cache.
        home = self._attempt.folder / "home"
        home.mkdir()
        os.environ.update(dict.fromkeys(_HOME_VARIABLES, str(home)), HF_HUB_OFFLINE="1")
        os.environ.setdefault("USER", "pruner")  # torch would look for it in /etc/passwd.
        tempfile.tempdir = None
        confine(readable, writable=self._attempt.folder)
        self._progress(0, 0, "Pruning")
        return location

    def _store_output(self, target: Path) -> None:
        """Make one file to download of what the run wrote at `target` and beside it."""
        alone = list(target.parent.iterdir()) == [target]
        if alone and target.is_file():
            target.rename(self._result / OUTPUT)
            self._send(output_kind="file")
            return
        root = target if alone else target.parent
        with (self._result / OUTPUT).open("wb") as file:
            file.writelines(zip_chunks(sorted(root.rglob("*")), root))
        shutil.rmtree(root)
        self._send(output_kind="folder" if alone else "files")

    def _progress(self, done: int, total: int, stage: str) -> None:
        self._send(stage=stage, done=int(done), total=int(total))

    def _warn(self, message: str) -> None:
        self._send(warnings=(*self._status.warnings, self._without_paths(message)))

    def _send(self, **changes: Any) -> None:
        with self._lock:
            self._status = self._status.model_copy(update=changes)
            self._connection.send_bytes(self._status.model_dump_json().encode())

    def _without_paths(self, message: str) -> str:
        for folder in sorted(self._public_names, key=len, reverse=True):
            name = self._public_names[folder]
            pattern = rf"(?<![\w.:/-]){re.escape(folder)}(?![\w-]){'' if name else '/?'}"
            message = re.sub(pattern, name.replace("\\", r"\\"), message)
        return message.encode(errors="backslashreplace").decode()


def _describe(error: Exception) -> str:
    if isinstance(error, PrunerError):
        return f"{RECIPE}: {error}" if isinstance(error, RecipeError) else str(error)
    traceback.print_exception(error)  # For the server's log.
    if isinstance(error, MemoryError):
        return "the job ran out of memory"
    return f"{type(error).__name__}: {error}".partition("\n")[0]


def main() -> None:
    attempt, descriptor = Attempt.model_validate_json(sys.argv[1]), int(sys.argv[2])
    os.set_inheritable(descriptor, False)
    with suppress(OSError):  # When memory runs out, Linux should kill a worker, not the server.
        Path("/proc/self/oom_score_adj").write_text("1000")
    set_tensorflow_defaults()
    with infrequent_garbage_collection():
        Worker(attempt, Connection(descriptor, readable=False)).run()


if __name__ == "__main__":
    main()
