"""Lists the members of a checkpoint: its files, or the entries of an `.npz` archive.

Each member is a head followed by the bytes of its tensors. The head is the format's header, or the
whole of a file that has no tensors.
"""

from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO
from zipfile import ZIP_STORED

import numpy as np
from numpy.typing import NDArray

from pruner.errors import PrunerError
from pruner.formats.npz import NpzFile
from pruner.formats.protocol import Checkpoint
from pruner.formats.safetensors.index import ShardedSafetensors
from pruner.formats.safetensors.model_folder import ModelFolder
from pruner.formats.safetensors.sharded import SafetensorsFile
from pruner.formats.stored_array import StoredArray, read_bytes, read_chunks
from pruner.packing.manifest import Container, Kind

Piece = tuple[StoredArray | None, NDArray[np.uint8]]
"""Consecutive bytes of a member, with the tensor that they hold, or None if they are its head."""


@dataclass(frozen=True)
class SourceMember:
    path: str
    kind: Kind
    size: int
    open: Callable[[], AbstractContextManager[IO[bytes]]]
    arrays: Collection[StoredArray] = ()
    deflated: bool = False

    @property
    def head(self) -> int:
        return self.size - sum(array.nbytes for array in self.arrays)

    def pieces(self) -> Iterator[Piece]:
        with self.open() as stream:
            yield from ((None, chunk) for chunk in read_chunks(stream, self.head))
            yield from ((array, read_bytes(stream, array.nbytes)) for array in self.arrays)


def list_members(checkpoint: Checkpoint) -> tuple[Container, list[SourceMember]]:
    match checkpoint:
        case SafetensorsFile():
            return "safetensors", _files(checkpoint, checkpoint.files[0].parent)
        case ShardedSafetensors():
            return "folder", _files(checkpoint, checkpoint.index.parent)
        case ModelFolder(weights=weights, folder=folder, others=others):
            return "folder", [*_files(weights, folder), *(_file(path, folder) for path in others)]
        case NpzFile():
            return "npz", _archive_members(checkpoint)
    raise PrunerError(
        "only safetensors and .npz checkpoints can be packed; "
        "`pruner export` makes a small file of a Keras model"
    )


def _files(weights: SafetensorsFile | ShardedSafetensors, folder: Path) -> list[SourceMember]:
    arrays = {shard.path.name: shard.header.arrays.values() for shard in weights.shards}
    # An index comes after its shards.
    paths = [*weights.files[1:], weights.files[0]]
    return [_file(path, folder, arrays.get(path.name, ())) for path in paths]


def _file(path: Path, folder: Path, arrays: Collection[StoredArray] = ()) -> SourceMember:
    name, size = path.relative_to(folder).as_posix(), path.stat().st_size
    kind: Kind = "safetensors" if arrays else "other"
    return SourceMember(name, kind, size, lambda: path.open("rb"), arrays)


def _archive_members(npz: NpzFile) -> list[SourceMember]:
    return [
        SourceMember(
            path=member.filename,
            kind="npy" if member.filename in npz.arrays else "other",
            size=member.file_size,
            open=partial(npz.open, member.filename),
            arrays=[npz.arrays[member.filename]] if member.filename in npz.arrays else [],
            deflated=member.compress_type != ZIP_STORED,
        )
        for member in npz.archive.infolist()
    ]
