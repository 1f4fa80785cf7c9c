"""`pruner prune --server`: runs a recipe as a job on a server, and writes its output here.

Each path that the recipe names gets a folder of its own in the job, such as `pruner-input/`, so
files keep their names and never clash. The job's messages are translated back to the local paths.
"""

import html
import io
import json
import os
import re
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import closing, nullcontext
from pathlib import Path
from typing import Any

from pruner.api.archives import open_zip, unpack, zip_chunks
from pruner.api.jobs.recipes import INPUT_KEY, paths_to_read
from pruner.api.jobs.records import OUTPUT, PAGE, Job, rewrite_messages
from pruner.cli.client import JobClient
from pruner.cli.console import print_hint, print_message
from pruner.errors import PrunerError, warn
from pruner.formats.folders import files_in
from pruner.formats.output import staged_output
from pruner.formats.replacing import shards_of
from pruner.formats.safetensors.config import CONFIG
from pruner.formats.tensorflow.prefixes import prefix_of
from pruner.recipes.locations import Key
from pruner.recipes.paths import user_path
from pruner.recipes.recipe import Recipe
from pruner.recipes.yaml_file import read_yaml
from pruner.reporting.progress import Progress
from pruner.reporting.report import Report


def prune_on_server(
    server: str,
    recipe_file: Path,
    recipe: Recipe,
    force: bool,
    dry_run: bool,
    page: Path | None,
    progress: Progress,
) -> Report:
    """Write `recipe.output` and the `page` as a local run would. Ctrl+C deletes the job."""
    request = _Request(recipe_file, recipe, dry_run)
    output = None if dry_run else recipe.output
    staging = output and staged_output(output, inputs=request.input_files, force=force)
    with closing(JobClient(server, progress)) as client, staging or nullcontext() as staged:
        try:
            client.submit(request.recipe, lambda: request.uploads(progress), dry_run)
            print_hint(f"If this terminal closes, the job goes on at {client.url}")
            job = client.wait()
            for message in job.warnings:
                warn(request.with_local_paths(message))
            if job.report is None:
                raise PrunerError(job.error)
            if staged:
                _download_output(client, job, staged)
            if page:
                client.download(PAGE, page)
                text = request.with_local_paths(page.read_text("utf-8"), html.escape)
                page.write_text(text, "utf-8")
        except PrunerError as error:
            raise PrunerError(request.with_local_paths(str(error))) from None
        except KeyboardInterrupt:
            if not client.delete():
                print_message("warning", f"the job could not be deleted; it is at {client.url}")
            raise
    return rewrite_messages(job.report, request.with_local_paths)


class _Request:
    """The recipe as it is sent, and the files that go with it."""

    def __init__(self, recipe_file: Path, recipe: Recipe, dry_run: bool) -> None:
        self._recipe_file = recipe_file
        self._local_folders: dict[str, str] = {}
        self._archives: dict[str, tuple[list[Path], Path]] = {}
        self.input_files: list[Path] = []
        # The user's own keys and values, so that the server's defaults are not overridden.
        given: Any = read_yaml(recipe_file)
        sent = {key: value for key, value in given.items() if value is not None}
        sent["input"] = recipe.input
        uploaded: dict[Path, str] = {}
        for key, location in paths_to_read(recipe).items():
            path = _named(location)
            if path not in uploaded:
                uploaded[path] = self._add_upload(key, path, may_be_missing=dry_run)
            sent = _with_value(sent, key, uploaded[path])
        if recipe.output:
            slash = "/" * recipe.output.endswith(("/", os.sep))
            name = Path(os.path.realpath(user_path(recipe.output))).name
            sent["output"] = self._folder_for("output", _named(recipe.output)) + name + slash
        self.recipe = json.dumps(sent, ensure_ascii=False).encode(errors="backslashreplace")

    def uploads(self, progress: Progress) -> Mapping[str, Iterable[bytes]]:
        files = [path for paths, _ in self._archives.values() for path in paths if path.is_file()]
        done, total = 0, sum(path.stat().st_size for path in files)
        progress.begin("Uploading")

        def counted(chunks: Iterator[bytes]) -> Iterator[bytes]:
            nonlocal done
            try:
                for chunk in chunks:
                    yield chunk
                    progress.update(done := min(done + len(chunk), total), total)
            except (OSError, UnicodeError) as error:
                raise PrunerError(f"a file cannot be uploaded: {error}") from None

        return {name: counted(zip_chunks(*archive)) for name, archive in self._archives.items()}

    def with_local_paths(self, text: str, escape: Callable[[str], str] = str) -> str:
        for remote, local in self._local_folders.items():
            text = text.replace(remote, escape(local))
        return re.sub(r"(?m)^recipe(\.yaml)?(?=: )", lambda _: escape(str(self._recipe_file)), text)

    def _add_upload(self, key: Key, path: Path, may_be_missing: bool) -> str:
        """Return the path that `path` will have in the job."""
        if key == INPUT_KEY and path.name == "saved_model.pb":
            path = _named(path.parent)
        try:
            files = _checkpoint_files(path) if key == INPUT_KEY else _contents(path)
        except OSError as error:
            raise PrunerError(f"{path} cannot be read: {error}") from None
        if not (files or may_be_missing):
            raise PrunerError(f"{path} does not exist")
        if key == INPUT_KEY:
            self.input_files = files
        folder = self._folder_for("-".join(map(str, key)), path)
        self._archives[f"{folder[:-1]}.zip"] = files, path.parent
        return folder + path.name

    def _folder_for(self, purpose: str, path: Path) -> str:
        """Return the job's folder for a path, and remember the local folder that it stands for."""
        self._local_folders[folder := f"pruner-{purpose}/"] = str(path).removesuffix(path.name)
        return folder


def _with_value(data: Any, key: Key, value: str) -> Any:
    """Return a copy of nested dicts and lists, since YAML's aliases let two keys share one."""
    if not key:
        return value
    changed = data.copy()
    changed[key[0]] = _with_value(data[key[0]], key[1:], value)
    return changed


def _named(location: str | Path) -> Path:
    """Return a path whose last part is a name, and not `.` or `..`."""
    path = user_path(location)
    return path.resolve() if path.name in ("", "..") else path


def _contents(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path] * path.exists()
    # A SavedModel has a folder `assets` even if that is empty.
    return [path, *filter(Path.is_dir, path.glob("[!.]*")), *files_in(path)]


def _checkpoint_files(path: Path) -> list[Path]:
    """Return what a run reads of a checkpoint. Opening it to ask could import TensorFlow."""
    if path.is_dir():
        return _contents(path)
    files = {path, *shards_of(path)}
    if ".safetensors" in path.name.lower() and path.exists():
        files.add(path.with_name(CONFIG))
    if (index := Path(f"{prefix_of(path)}.index")).is_file():
        files |= {index, *shards_of(index), path.with_name("checkpoint")}
    return sorted(filter(Path.is_file, files))


def _download_output(client: JobClient, job: Job, staged: Path) -> None:
    if job.output_kind == "file":
        client.download(OUTPUT, staged)
        return
    with tempfile.TemporaryDirectory(dir=staged.parent) as scratch:
        client.download(OUTPUT, path := Path(scratch, OUTPUT))
        with io.FileIO(path) as file, open_zip(file, "the output") as archive:
            unpack(archive, "the output", staged if job.output_kind == "folder" else staged.parent)
