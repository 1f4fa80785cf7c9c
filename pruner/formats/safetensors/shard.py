"""The tensors of one safetensors file, and copies of that file with new values."""

import io
from collections.abc import Collection, Iterable
from functools import partial
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from pruner.errors import PrunerError
from pruner.formats.protocol import Replace
from pruner.formats.safetensors.header import (
    Renamed,
    Shapes,
    parse_header,
    read_header,
    resize_header,
    with_new_names,
)
from pruner.formats.safetensors.overlap import flushing, run_overlapped
from pruner.formats.stamps import take_stamps
from pruner.formats.stored_array import StoredArray, read_bytes, read_chunks

PACKED_VERSION_KEY = "pruner.packed"


class Shard:
    """One safetensors file. It is not kept open or mapped, so reading does not grow memory."""

    def __init__(self, path: Path) -> None:
        self.path = path.absolute()  # A worker has a working directory of its own.
        self.stamps = take_stamps([path])
        self.header = read_header(path)
        if PACKED_VERSION_KEY in self.header.metadata:
            raise PrunerError(f"{path} is a packed file; `pruner unpack` restores the checkpoint")

    def read(self, name: str) -> NDArray[Any]:
        array = self.header.arrays[name]
        with self.path.open("rb") as stream:
            stream.seek(array.offset)
            return array.decode(read_bytes(stream, array.nbytes))

    def write_copy(
        self,
        destination: Path,
        names: Collection[str],
        replace: Replace,
        shapes: Shapes | None = None,
        renamed: Renamed | None = None,
    ) -> None:
        """Write a copy in which each of `names` holds `replace(name)`.

        Several threads call `replace`, for tensors whose total size is at most the largest one's.
        Those of `names` that are in `shapes` are stored at that new shape. All arguments
        use the names that the tensors have before they are `renamed`.
        """
        originals = self.header.arrays
        with self.path.open("rb") as stream:
            head = read_bytes(stream, self.header.size).tobytes()
        arrays = originals
        if shapes or renamed:
            head = resize_header(head, shapes or {}, renamed or {})
            old_names = with_new_names({name: name for name in originals}, renamed or {})
            arrays = {old_names[n]: a for n, a in parse_header(io.BytesIO(head)).arrays.items()}

        def keep(name: str, array: StoredArray) -> None:
            with self.path.open("rb") as source:
                source.seek(originals[name].offset)
                _write_at(destination, array.offset, read_chunks(source, array.nbytes))

        def change(name: str, array: StoredArray) -> None:
            _write_at(destination, array.offset, [array.encode(replace(name))])

        jobs = (
            (array.nbytes, partial(change, name, array))
            if name in names
            else (0, partial(keep, name, array))
            for name, array in arrays.items()
        )
        with flushing(destination):
            destination.write_bytes(head)
            run_overlapped(jobs, budget=max((a.nbytes for a in arrays.values()), default=0))


def _write_at(path: Path, offset: int, chunks: Iterable[NDArray[Any]]) -> None:
    with path.open("r+b") as stream:
        stream.seek(offset)
        stream.writelines(chunk.data for chunk in chunks)
