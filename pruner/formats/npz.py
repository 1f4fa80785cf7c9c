"""Reads and writes checkpoints in NumPy's `.npz` format, a zip archive of `.npy` files."""

import copy
import shutil
from collections.abc import Collection, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from tokenize import TokenError
from typing import IO, Any
from zipfile import BadZipFile, ZipFile, ZipInfo

import ml_dtypes
import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from pruner.errors import PrunerError, refusing
from pruner.formats.damage import ZIP_ERRORS
from pruner.formats.protocol import Replace
from pruner.formats.stored_array import CHUNK_BYTES, StoredArray, read_bytes
from pruner.weights.name_roles import guess_tensors


def parse_npy_header(stream: IO[bytes], member: str) -> StoredArray:
    version = npy.read_magic(stream)
    read_header = npy.read_array_header_1_0 if version == (1, 0) else npy.read_array_header_2_0
    try:
        shape, fortran, dtype = read_header(stream)
    except (TokenError, SyntaxError, TypeError, LookupError, RecursionError, MemoryError):
        # The header is a Python literal, and NumPy lets its parser's errors through.
        raise ValueError(f"the header of {member!r} cannot be parsed") from None
    if not all(type(size) is int and 0 <= size < 2**63 for size in shape):
        raise ValueError(f"the shape of {member!r} holds something that is not a size")
    if dtype.hasobject:
        raise PrunerError(
            f"{member!r} holds pickled objects, and reading a pickle can run any code. "
            "Convert it to plain arrays, each saved under a key of its own"
        )
    if dtype == np.dtype("V2"):  # NumPy saves bfloat16 as two bytes of no type.
        dtype = np.dtype(ml_dtypes.bfloat16)
    return StoredArray(member.removesuffix(".npy"), shape, dtype, stream.tell(), fortran)


class NpzFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.files = [path]
        with self._reading():
            self.archive = ZipFile(path)
        try:
            self.arrays = self._list_arrays()
        except BaseException:
            self.close()
            raise
        self.tensors = guess_tensors(self.arrays.values())

    def _list_arrays(self) -> dict[str, StoredArray]:
        """Describe the arrays, under the names of the members that hold them."""
        members = self.archive.namelist()
        if len(set(members)) < len(members):
            raise PrunerError(f"{self.path} holds two members of the same name")
        arrays = {}
        for member in self.archive.infolist():
            if not member.filename.endswith(".npy"):
                continue
            with self.open(member.filename) as stream, self._reading(ValueError):
                array = arrays[member.filename] = parse_npy_header(stream, member.filename)
                if array.offset + array.nbytes != member.file_size:
                    raise BadZipFile(f"the size of {member.filename!r} does not fit its shape")
        return arrays

    @contextmanager
    def open(self, member: str) -> Iterator[IO[bytes]]:
        # `zipfile` raises RuntimeError for encryption and for unknown kinds of compression.
        with self._reading(RuntimeError):
            stream = self.archive.open(member)
        with self._reading(), stream:
            yield stream

    def read(self, name: str) -> NDArray[Any]:
        array = self.arrays[f"{name}.npy"]
        with self.open(f"{name}.npy") as stream, self._reading(MemoryError):
            stream.read(array.offset)
            return array.decode(read_bytes(stream, array.nbytes))

    def write_copy(self, destination: Path, names: Collection[str], replace: Replace) -> None:
        with ZipFile(destination, "w") as archive:
            archive.comment = self.archive.comment
            for member in self.archive.infolist():
                array = self.arrays.get(member.filename)
                with self.open(member.filename) as source, add_member(archive, member) as target:
                    if array and array.name in names:
                        target.write(source.read(array.offset))
                        target.write(array.encode(replace(array.name)).data)
                    else:
                        shutil.copyfileobj(source, target, CHUNK_BYTES)

    def close(self) -> None:
        self.archive.close()

    def _reading(self, *also: type[Exception]) -> AbstractContextManager[None]:
        return refusing(f"{self.path} is truncated, damaged or not .npz", *ZIP_ERRORS, *also)


def add_member(archive: ZipFile, member: ZipInfo) -> IO[bytes]:
    """Begin a member as `numpy.savez` does, with the date and compression of `member`."""
    return archive.open(copy.copy(member), "w", force_zip64=True)
