"""Streams the multipart form of `POST /v1/jobs` into a job's folder, within the upload limits."""

import errno
import io
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from fastapi import HTTPException
from python_multipart.exceptions import FormParserError
from python_multipart.multipart import MultipartParser, parse_options_header

from pruner.api.archives import CheckedReader, open_zip, unpack
from pruner.api.jobs.recipes import check_recipe, check_uploaded
from pruner.api.jobs.records import RECIPE, UPLOADS
from pruner.api.settings import Settings, TooLargeError
from pruner.errors import PrunerError, RecipeError
from pruner.formats.folders import is_plain_name
from pruner.formats.stored_array import CHUNK_BYTES
from pruner.recipes.recipe import Recipe
from pruner.recipes.validation import shorten
from pruner.recipes.yaml_file import MOST_BYTES, parse_yaml

_INDEX_BYTES_PER_FILE = 400  # In a zip's list of members, with a long name.
_NAME_CLASHES = (errno.EEXIST, errno.ENOTDIR, errno.EISDIR)


@contextmanager
def upload_errors() -> Iterator[None]:
    """Turn what can go wrong in storing a form into an error that names no path of the server."""
    try:
        yield
    except RecipeError as error:
        raise PrunerError(f"recipe: {error}") from None
    except FormParserError as error:
        raise PrunerError(f"the form cannot be read: {error}") from None
    except OSError as error:
        name = shorten(Path(error.filename or "").name)
        if error.errno in _NAME_CLASHES:
            raise PrunerError(f"two uploaded files or folders have the name {name}") from None
        if error.errno == errno.ENAMETOOLONG:
            raise PrunerError(f"the name {name} is too long") from None
        raise HTTPException(507, f"the server cannot store the upload: {error.strerror}") from None


class JobForm:
    """Takes the body's chunks in `write`, and checks the recipe as soon as that has arrived."""

    def __init__(self, content_type: str, folder: Path, settings: Settings, dry_run: bool) -> None:
        self._folder, self._settings, self._dry_run = folder, settings, dry_run
        self._uploads = folder / UPLOADS
        self._uploads.mkdir(parents=True)
        self._recipe: Recipe | None = None
        self._archives: list[Path] = []
        self._files = self._bytes = 0
        self._header_name, self._header_value = bytearray(), bytearray()
        self._disposition: dict[bytes, bytes] = {}
        self._part: BinaryIO = io.BytesIO()
        self._complete = False
        if not (boundary := parse_options_header(content_type)[1].get(b"boundary")):
            raise PrunerError("the form cannot be read: its Content-Type has no boundary")
        self._parser = MultipartParser(
            boundary,
            {
                "on_header_field": lambda data, a, b: self._header_name.extend(data[a:b]),
                "on_header_value": lambda data, a, b: self._header_value.extend(data[a:b]),
                "on_header_end": self._end_header,
                "on_headers_finished": self._begin_part,
                "on_part_data": lambda data, a, b: self._write_part(data[a:b]),
                "on_part_end": self._end_part,
                "on_end": self._end,
            },
        )

    def write(self, chunk: bytes) -> None:
        self._parser.write(chunk)

    def finish(self) -> Recipe:
        """Unpack the archives, and return the recipe if all that it names has been uploaded."""
        if not self._complete:
            raise PrunerError("the form cannot be read: it is truncated")
        if self._recipe is None:
            raise PrunerError("the form needs a part 'recipe'")
        for path in self._archives:
            self._unpack(path)
        if not self._dry_run:
            check_uploaded(self._recipe, self._uploads)
        return self._recipe

    def close(self) -> None:
        with suppress(OSError):  # After a failed write, closing fails in the same way.
            self._part.close()

    def _end_header(self) -> None:
        if self._header_name.lower() == b"content-disposition":
            self._disposition = parse_options_header(bytes(self._header_value))[1]
        self._header_name, self._header_value = bytearray(), bytearray()

    def _begin_part(self) -> None:
        name = self._disposition.get(b"name", b"").decode(errors="replace")
        filename = self._disposition.get(b"filename", b"").decode(errors="replace")
        if name not in ("recipe", "file") or (name == "recipe" and self._recipe):
            raise PrunerError(
                f"the form takes one 'recipe' and any number of 'file', got {shorten(name)}"
            )
        if name == "recipe" or not filename:
            self._part = io.BytesIO()
            return
        is_archive = filename.lower().endswith(".zip")
        if not is_plain_name(filename[:-4] if is_archive else filename):
            raise PrunerError(f"{shorten(filename)} is not a plain file name; zip a folder")
        self._count(files=1)
        path = self._uploads / filename
        if is_archive:
            path = self._folder / filename
            self._archives.append(path)
        self._part = path.open("xb")

    def _write_part(self, data: bytes) -> None:
        if not isinstance(self._part, io.BytesIO):
            self._count(size=len(data))
        elif self._disposition[b"name"] == b"file":  # Browsers send an unused one, but empty.
            raise PrunerError("'file' must be a file, not text; with curl, write -F file=@PATH")
        elif self._part.tell() > MOST_BYTES:
            return  # Parsing will refuse it.
        self._part.write(data)

    def _end_part(self) -> None:
        if isinstance(self._part, io.BytesIO) and self._disposition[b"name"] == b"recipe":
            content = self._part.getvalue()
            self._recipe = Recipe.checked(parse_yaml(content, "recipe"), context="recipe")
            check_recipe(self._recipe, allow_hub=self._settings.allow_hub, dry_run=self._dry_run)
            (self._folder / RECIPE).write_bytes(content)
        self._part.close()
        self._disposition = {}

    def _end(self) -> None:
        self._complete = True

    def _unpack(self, path: Path) -> None:
        def check_index(size: int) -> None:
            if size > CHUNK_BYTES:
                self._check_file_count(size // _INDEX_BYTES_PER_FILE)

        with CheckedReader(path, check_index) as file, open_zip(file, path.name) as archive:
            members = archive.infolist()
            unpacked_size = sum(member.file_size for member in members)
            self._count(files=len(members) - 1, size=unpacked_size - path.stat().st_size)
            folder = self._uploads / path.name[:-4]
            folder.mkdir()
            unpack(archive, path.name, folder, redundant_root=folder.name)
        path.unlink()

    def _count(self, files: int = 0, size: int = 0) -> None:
        self._files += files
        self._bytes += size
        self._check_file_count(self._files)
        self._settings.check_size("the unpacked upload", self._bytes, "max_upload")

    def _check_file_count(self, files: int) -> None:
        if files > (limit := self._settings.max_upload_files):
            raise TooLargeError(
                f"the upload is over the limit of {limit:,} files (--max-upload-files)"
            )
