"""A whole Keras model: a `.keras` archive, or the same files in a folder."""

import io
import shutil
import struct
import tempfile
from collections.abc import Collection
from contextlib import AbstractContextManager, ExitStack
from pathlib import Path
from typing import IO, Any
from zipfile import ZIP_STORED, ZipFile, ZipInfo

import h5py
from numpy.typing import NDArray

from pruner.errors import PrunerError, refusing
from pruner.formats.damage import ZIP_ERRORS
from pruner.formats.folders import copy_files, files_in
from pruner.formats.keras.config import parse_config
from pruner.formats.keras.hdf5 import Hdf5File
from pruner.formats.keras.weights_files import KerasHdf5, KerasWeights, ShardedKerasHdf5
from pruner.formats.npz import add_member
from pruner.formats.output import check_suffix
from pruner.formats.protocol import Checkpoint, Replace
from pruner.formats.stamps import unchanged
from pruner.formats.stored_array import CHUNK_BYTES

CONFIG, WEIGHTS, WEIGHTS_INDEX = "config.json", "model.weights.h5", "model.weights.json"

# Keras does not compress. An archive that is past both limits was made to fill a disk.
MAX_EXPANSION, ALWAYS_ALLOWED_BYTES = 100, 256 << 20

# Damage to its structure can hang the HDF5 library, so the checksum comes first. A larger file
# is nearly all values, and is checked while it is copied, which spares a dry run from reading it.
_CHECKED_FIRST_BYTES = 64 << 20

_LOCAL_HEADER = struct.Struct("<26xHH")  # Ends in the lengths of the name and the extra field.


def open_keras_file(path: Path) -> Checkpoint:
    """Open a `.keras` file. One from before TensorFlow 2.13 is a legacy HDF5 file, not a zip."""
    return KerasHdf5(path) if h5py.is_hdf5(path) else KerasArchive(path)


class KerasArchive(KerasWeights):
    def __init__(self, path: Path) -> None:
        self._path = path
        with self._reading():
            super().__init__([path], {}, path)

    def _open_part(self, path: Path, stack: ExitStack) -> Hdf5File:
        """Open the weights in the archive, and read the config that lies beside them."""
        self._archive = stack.enter_context(ZipFile(path))
        self._check_members()
        self._config = parse_config(self._archive.read(CONFIG), f"{CONFIG} in {path}")
        stream = self._open_seekable(self._archive.getinfo(WEIGHTS), stack)
        return Hdf5File(stream, f"{WEIGHTS} in {path}")

    def write_copy(self, destination: Path, names: Collection[str], replace: Replace) -> None:
        if destination.suffix.lower() != ".keras":
            raise PrunerError("for Keras to load it, the output must end in .keras")
        part = self._parts[self._path]
        keys, replace_key = self._by_key(part, names, replace)
        with unchanged(self._stamps), ZipFile(destination, "w") as archive, self._reading():
            archive.comment = self._archive.comment
            for member in self._archive.infolist():
                with self._archive.open(member) as source, add_member(archive, member) as target:
                    if member.filename == WEIGHTS:
                        part.write_copy(source, target, keys, replace_key, destination.parent)
                    else:
                        shutil.copyfileobj(source, target, CHUNK_BYTES)

    def _check_members(self) -> None:
        members, names = self._archive.infolist(), self._archive.namelist()
        if len(set(names)) < len(names):
            raise PrunerError(f"{self._path} holds two members of the same name")
        for needed in (CONFIG, WEIGHTS):
            if needed not in names:
                raise PrunerError(f"{self._path} is not a Keras model: it holds no {needed}")
        if any(member.flag_bits & 1 for member in members):
            raise PrunerError(f"{self._path} is encrypted")
        size = sum(member.file_size for member in members)
        if size > max(ALWAYS_ALLOWED_BYTES, MAX_EXPANSION * self._path.stat().st_size):
            raise PrunerError(
                f"{self._path} is refused: it would unpack to {size:,} bytes, "
                f"over {MAX_EXPANSION} times its size"
            )

    def _open_seekable(self, member: ZipInfo, stack: ExitStack) -> IO[bytes]:
        """Open a member for random access, which HDF5 needs and `zipfile` makes slow."""
        with self._archive.open(member) as source:
            if member.compress_type != ZIP_STORED:
                unpacked = stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
                shutil.copyfileobj(source, unpacked, CHUNK_BYTES)
                return unpacked
            while member.file_size <= _CHECKED_FIRST_BYTES and source.read(CHUNK_BYTES):
                pass
        file = stack.enter_context(self._path.open("rb"))
        file.seek(member.header_offset)
        skipped: int = sum(_LOCAL_HEADER.unpack(file.read(_LOCAL_HEADER.size)))
        return io.BufferedReader(_FileSlice(file, file.tell() + skipped, member.file_size))

    def _reading(self) -> AbstractContextManager[None]:
        problem = f"{self._path} is truncated, damaged or not .keras"
        return refusing(problem, *ZIP_ERRORS, UnicodeError)


class _FileSlice(io.RawIOBase):
    """A range of a file's bytes, as a file of its own."""

    def __init__(self, file: io.BufferedReader, start: int, size: int) -> None:
        self.name = file.name
        self._file, self._start, self._size, self._position = file, start, size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET, /) -> int:
        self._position = (0, self._position, self._size)[whence] + offset
        return self._position

    def readinto(self, buffer: Any, /) -> int:
        self._file.seek(self._start + self._position)
        count = self._file.readinto(memoryview(buffer)[: max(0, self._size - self._position)])
        self._position += count
        return count


class KerasFolder:
    """The folder that `model.save(zipped=False)` writes, or a KerasHub preset."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        path = folder / CONFIG
        config = parse_config(path.read_bytes(), path) if path.exists() else {}
        self._weights: Checkpoint = (
            KerasHdf5(folder / WEIGHTS, config)
            if (folder / WEIGHTS).exists()
            else ShardedKerasHdf5(folder / WEIGHTS_INDEX, config)
        )
        self.tensors = self._weights.tensors
        self._others = [path for path in files_in(folder) if path not in self._weights.files]
        self.files = [folder, *self._weights.files, *self._others]

    def read(self, name: str) -> NDArray[Any]:
        return self._weights.read(name)

    def write_copy(self, destination: Path, names: Collection[str], replace: Replace) -> None:
        check_suffix(destination.name, "")
        self.copy_other_files(destination)
        self._weights.write_copy(destination / self._weights.files[0].name, names, replace)

    def copy_other_files(self, destination: Path) -> None:
        """Copy the files that lie beside the weights, unless `destination` has them already."""
        folder = self._folder
        missing = [p for p in self._others if not (destination / p.relative_to(folder)).exists()]
        copy_files(missing, folder, destination)

    def close(self) -> None:
        self._weights.close()
