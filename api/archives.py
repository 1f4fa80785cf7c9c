"""Packs folders into zip archives as a stream, and unpacks archives that are not trusted."""

import io
import shutil
import stat
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PureWindowsPath
from zipfile import ZIP_DEFLATED, ZIP_STORED, BadZipFile, ZipFile, ZipInfo

from pruner.errors import PrunerError
from pruner.formats.stored_array import CHUNK_BYTES
from pruner.recipes.validation import shorten

# Under bzip2 and LZMA, `zipfile` inflates without bound before it compares sizes.
SAFE_COMPRESSIONS = (ZIP_STORED, ZIP_DEFLATED)
_MAX_DEPTH = 64
_ENCRYPTED, _UTF8_NAME = 1, 1 << 11  # Flags of a member.


class CheckedReader(io.FileIO):
    """A file that calls `check` with the size of each read, before reading.

    `zipfile` loads its list of members in a single read, so `check` can refuse a huge list.
    """

    def __init__(self, path: Path, check: Callable[[int], object]) -> None:
        super().__init__(path)
        self._check = check

    def read(self, size: int | None = -1, /) -> bytes:
        self._check(size or 0)
        return super().read(size)


class _Buffer(io.RawIOBase):
    """A stream that cannot seek, so `zipfile` never goes back to bytes that it has written."""

    def __init__(self) -> None:
        self._chunks: list[bytes] = []

    def write(self, data: bytes, /) -> int:  # type: ignore[override]
        self._chunks.append(data)
        return len(data)

    def take(self) -> bytes:
        chunks, self._chunks = self._chunks, []
        return b"".join(chunks)


def zip_chunks(paths: Iterable[Path], root: Path) -> Iterator[bytes]:
    """Yield an uncompressed archive of these files and folders, named relative to `root`."""
    buffer = _Buffer()
    with ZipFile(buffer, "w") as archive:
        for path in paths:
            member = ZipInfo.from_file(path, path.relative_to(root), strict_timestamps=False)
            if member.is_dir():
                archive.writestr(member, b"")
                continue
            with path.open("rb") as source, archive.open(member, "w") as target:
                while chunk := source.read(CHUNK_BYTES):
                    target.write(chunk)
                    yield buffer.take()
    yield buffer.take()


@contextmanager
def open_zip(file: io.FileIO, name: str) -> Iterator[ZipFile]:
    """Open an archive, and report any damage that is found while it is open as a PrunerError."""
    try:
        with ZipFile(file) as archive:
            yield archive
    except PrunerError:
        raise
    except (BadZipFile, EOFError, zlib.error, NotImplementedError, ValueError) as error:
        raise PrunerError(f"{name} is truncated, damaged or not a zip archive: {error}") from None


def unpack(archive: ZipFile, name: str, folder: Path, redundant_root: str | None = None) -> None:
    """Write the members as plain files and folders inside `folder`.

    If all of them lie in one folder named `redundant_root`, as after `zip -r model.zip model`,
    that level is left out.
    """
    members = [(member, _path_parts(member, name)) for member in archive.infolist()]
    members = [(member, parts) for member, parts in members if parts and parts[0] != "__MACOSX"]
    skipped = all(
        parts[0] == redundant_root and (len(parts) > 1 or _is_folder(member))
        for member, parts in members
    )
    for member, parts in members:
        path = folder.joinpath(*parts[skipped:])
        if _is_folder(member):
            path.mkdir(parents=True, exist_ok=True)
            continue
        path.parent.mkdir(parents=True, exist_ok=True)
        with archive.open(member) as source, path.open("xb") as target:
            shutil.copyfileobj(source, target, CHUNK_BYTES)


def _is_folder(member: ZipInfo) -> bool:
    return member.filename.endswith(("/", "\\"))


def _path_parts(member: ZipInfo, name: str) -> tuple[str, ...]:
    """Return the member's folders and file name, or refuse a member that is not plain data."""
    filename = member.filename
    if not member.flag_bits & _UTF8_NAME:
        with suppress(UnicodeError):  # `zip` and macOS write UTF-8 without setting that flag.
            filename = filename.encode("cp437").decode()
    path = PureWindowsPath(filename)  # PowerShell separates folders with backslashes.
    faults = {
        "leads out of its folder": path.anchor or ".." in path.parts,
        f"lies over {_MAX_DEPTH} folders deep": len(path.parts) > _MAX_DEPTH,
        "is a link; zip the file that it points to": stat.S_ISLNK(member.external_attr >> 16),
        "has a damaged entry": not 0 <= member.header_offset < 1 << 62,
        "is encrypted": member.flag_bits & _ENCRYPTED,
        "is neither stored nor deflated": member.compress_type not in SAFE_COMPRESSIONS,
    }
    if fault := next(filter(faults.get, faults), None):
        raise PrunerError(f"{name}: {shorten(filename)} {fault}")
    return path.parts
