"""One safetensors file, which may be a shard."""

from collections.abc import Collection, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from pruner.errors import PrunerError
from pruner.formats.protocol import Replace
from pruner.formats.safetensors.header import read_header
from pruner.formats.safetensors.overlap import flushing, run_overlapped
from pruner.formats.safetensors.sharded import Destinations, Sharded
from pruner.formats.stored_array import StoredArray, read_bytes, read_chunks
from pruner.weights.name_roles import guess_tensors
from pruner.weights.tensors import TensorInfo

PACKED_VERSION_KEY = "pruner.packed"


class SafetensorsFile(Sharded):
    """Holds no open file and no mapping, so memory does not grow with what has been read."""

    def __init__(self, path: Path) -> None:
        self.path = path.absolute()  # A worker has a working directory of its own.
        self.files = [path]
        self.shards = [self]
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

    def copying(self, destination: Path) -> AbstractContextManager[Destinations]:
        return nullcontext({self: destination})

    def write_copy(self, destination: Path, names: Collection[str], replace: Replace) -> None:
        """Calls `replace` from several threads, for tensors that together fit the largest."""

        def keep(offset: int, count: int) -> None:
            with self.path.open("rb") as source:
                source.seek(offset)
                _write_at(destination, offset, read_chunks(source, count))

        def change(array: StoredArray) -> None:
            _write_at(destination, array.offset, [array.encode(replace(array.name))])

        arrays = self.header.arrays.values()
        jobs = (
            (array.nbytes, partial(change, array))
            if array.name in names
            else (0, partial(keep, array.offset, array.nbytes))
            for array in arrays
        )
        with flushing(destination):
            keep(0, self.header.size)
            run_overlapped(jobs, budget=max((array.nbytes for array in arrays), default=0))

    def close(self) -> None:
        pass


def _write_at(path: Path, offset: int, chunks: Iterable[NDArray[Any]]) -> None:
    with path.open("r+b") as stream:
        stream.seek(offset)
        stream.writelines(chunk.data for chunk in chunks)
