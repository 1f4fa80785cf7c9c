"""One safetensors file, which may be a shard."""

from collections.abc import Collection, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from pruner.errors import PrunerError
from pruner.formats.name_roles import guess_tensors
from pruner.formats.protocol import Replace
from pruner.formats.safetensors_header import read_header
from pruner.formats.stored_array import read_bytes, read_chunks
from pruner.tensors import TensorInfo

PACKED_VERSION_KEY = "pruner.packed"


class SafetensorsFile:
    """Holds no open file and no mapping, so memory does not grow with what has been read."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.files = [path]
        self.header = read_header(path)
        if PACKED_VERSION_KEY in self.header.metadata:
            raise PrunerError(f"{path} is a packed file; `pruner unpack` restores the checkpoint")

    @cached_property
    def tensors(self) -> Sequence[TensorInfo]:
        return guess_tensors(self.header.arrays.values())

    def read(self, name: str) -> NDArray[Any]:
        array = self.header.arrays[name]
        with self.path.open("rb") as stream:
            stream.seek(array.offset)
            return array.decode(read_bytes(stream, array.nbytes))

    def write_copy(self, destination: Path, names: Collection[str], replace: Replace) -> None:
        with self.path.open("rb") as source, destination.open("wb") as copy:
            copy.writelines(read_chunks(source, self.header.size))
            for name, array in self.header.arrays.items():
                if name in names:
                    copy.write(array.encode(replace(name)))
                else:
                    source.seek(array.offset)
                    copy.writelines(read_chunks(source, array.nbytes))

    def close(self) -> None:
        pass
