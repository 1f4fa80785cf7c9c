"""Unpacks a packed file, to the original files or to arrays."""

import io
import math
import os
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any
from zipfile import ZIP_DEFLATED, ZIP_STORED, ZipFile, ZipInfo

import numpy as np
from numpy.typing import NDArray

from pruner.errors import refusing
from pruner.formats.npz import add_member, parse_npy_header
from pruner.formats.output import check_suffix, staged_output
from pruner.formats.safetensors.header import parse_header, read_header
from pruner.formats.stored_array import StoredArray, read_bytes, read_chunks
from pruner.packing.blocks import Tiling, join
from pruner.packing.manifest import HEADS, Manifest, Member, index_key, values_key
from pruner.packing.members import Piece
from pruner.recipes.paths import user_path


def unpack(
    input: str | os.PathLike[str], output: str | os.PathLike[str], *, force: bool = False
) -> None:
    """Restore the checkpoint that `pack` was given, bit for bit.

    Args:
        input: A packed file.
        output: A file of the original's kind, or a folder if it had several files.
        force: Replace an existing output.
    """
    packed = _PackedFile(user_path(input))
    container = packed.manifest.container
    check_suffix(output, "" if container == "folder" else f".{container}")
    contents = [Path(member.path) for member in packed.manifest.members]
    with staged_output(output, inputs=[packed.path], force=force, contents=contents) as staged:
        if container == "npz":
            with ZipFile(staged, "w") as archive:
                for member, pieces in packed.members():
                    info = ZipInfo(member.path)
                    info.compress_type = ZIP_DEFLATED if member.deflated else ZIP_STORED
                    _write(add_member(archive, info), pieces)
        else:
            for member, pieces in packed.members():
                path = staged / member.path if container == "folder" else staged
                path.parent.mkdir(parents=True, exist_ok=True)
                _write(path.open("xb"), pieces)


def load_packed(path: str | os.PathLike[str]) -> dict[str, NDArray[Any]]:
    """Return a packed file's tensors as dense NumPy arrays, by name."""
    return {
        array.name: array.decode(data)
        for _, pieces in _PackedFile(user_path(path)).members()
        for array, data in pieces
        if array
    }


def _write(target: IO[bytes], pieces: Iterator[Piece]) -> None:
    with target:
        for _, data in pieces:
            target.write(data.data)


class _PackedFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        with self._reading():
            self._header = read_header(path)
            self.manifest = Manifest.from_metadata(self._header.metadata, path)
            self._heads = self._header.arrays[HEADS]
            if self._heads.nbytes != sum(member.head for member in self.manifest.members):
                raise ValueError("its heads do not fit its manifest")

    def members(self) -> Iterator[tuple[Member, Iterator[Piece]]]:
        start = self._heads.offset
        for member in self.manifest.members:
            yield member, self._checked_pieces(member, start)
            start += member.head

    def _checked_pieces(self, member: Member, head_start: int) -> Iterator[Piece]:
        crc32 = 0
        with self._reading(), self.path.open("rb") as stream:
            stream.seek(head_start)
            for array, data in self._pieces(stream, member):
                crc32 = zlib.crc32(data.data, crc32)
                yield array, data
            if crc32 != member.crc32:
                raise ValueError(f"{member.path!r} fails its checksum")

    def _pieces(self, stream: IO[bytes], member: Member) -> Iterator[Piece]:
        if member.kind == "other":
            yield from ((None, chunk) for chunk in read_chunks(stream, member.head))
            return
        head = read_bytes(stream, member.head)
        yield None, head
        if member.kind == "npy":
            arrays = [parse_npy_header(io.BytesIO(head.data), member.path)]
        else:
            arrays = list(parse_header(io.BytesIO(head.data)).arrays.values())
        for array in arrays:
            yield array, self._restore(stream, array, member)

    def _restore(self, stream: IO[bytes], array: StoredArray, member: Member) -> NDArray[np.uint8]:
        data = self._read(stream, values_key(array.name))
        if array.name in member.tilings:
            tiling = Tiling(*member.tilings[array.name])
            index = self._read(stream, index_key(array.name))
            if math.prod(tiling.view) != math.prod(array.shape) or index.size != tiling.index_bytes:
                raise ValueError(f"the index of {array.name!r} does not fit its shape")
            data = join(data.view(f"u{array.dtype.itemsize}"), index, tiling).view(np.uint8)
        if data.size != array.nbytes:
            raise ValueError(f"the values of {array.name!r} do not fit its shape")
        return data

    def _read(self, stream: IO[bytes], key: str) -> NDArray[np.uint8]:
        stored = self._header.arrays[key]
        stream.seek(stored.offset)
        return read_bytes(stream, stored.nbytes)

    @contextmanager
    def _reading(self) -> Iterator[None]:
        # Damage to a head can surface as any error of its parser.
        with (
            refusing(f"{self.path} is damaged", Exception),
            refusing(f"{self.path} cannot be read", OSError, MemoryError),
        ):
            yield
