"""Writes a packed file.

A safetensors header comes first and gives the size of every tensor, so the input is read twice:
once to find the sizes, and once to write the values.
"""

import os
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pruner.errors import PrunerError
from pruner.formats import open_checkpoint
from pruner.formats.output import check_output, check_suffix, staged_output
from pruner.formats.safetensors.header import CODES, Entry, write_header
from pruner.formats.stored_array import StoredArray
from pruner.packing.blocks import Tiling, find_tiling, split
from pruner.packing.manifest import HEADS, Container, Manifest, Member, index_key, values_key
from pruner.packing.members import SourceMember, list_members

_BYTE = np.dtype(np.uint8)
_INDEX_ENTRY_BYTES = 128  # About what one more index adds to the header.


class PackedSizes(NamedTuple):
    original: int
    packed: int


def pack(
    input: str | os.PathLike[str], output: str | os.PathLike[str], *, force: bool = False
) -> PackedSizes:
    """Store a checkpoint in one safetensors file without its zero blocks, losing nothing.

    Args:
        input: A safetensors file, index or model folder, a `.npz` file, or `hf://org/name`.
        output: The packed file, for `unpack` and `load_packed`.
        force: Replace an existing output.

    Returns:
        The sizes in bytes, as `original` and `packed`.
    """
    check_suffix(output, ".safetensors")
    check_output(output, force=force)  # Before any download.
    with (
        open_checkpoint(input) as checkpoint,
        staged_output(output, inputs=checkpoint.files, force=force) as staged,
    ):
        container, sources = list_members(checkpoint)
        _write(staged, container, sources)
        original = sum(source.size for source in sources)
        if container == "npz":  # Its members may be compressed.
            original = checkpoint.files[0].stat().st_size
        return PackedSizes(original, staged.stat().st_size)


def _write(path: Path, container: Container, sources: list[SourceMember]) -> None:
    scans = [_scan(source) for source in sources]
    manifest = Manifest(container=container, members=[member for member, _ in scans])
    entries = [entry for _, of_member in scans for entry in of_member]
    entries.append((HEADS, (sum(source.head for source in sources),), _BYTE))
    with path.open("wb") as packed:
        offsets = write_header(packed, entries, manifest.to_metadata())
        for source, member in zip(sources, manifest.members, strict=True):
            for key, data in _packed_bytes(source, member):
                packed.seek(offsets[key])
                offsets[key] += packed.write(data.data)


def _scan(source: SourceMember) -> tuple[Member, list[Entry]]:
    """Make the first pass: find the checksum, each tensor's block size, and what will be stored."""
    entries: list[Entry] = []
    tilings, crc32 = {}, 0
    for array, data in source.pieces():
        crc32 = zlib.crc32(data.data, crc32)
        if array is None:
            continue
        shape = array.storage_shape
        if found := _tiling_if_smaller(data, array):
            tiling, kept = found
            tilings[array.name] = tiling.view, tiling.block
            shape = (kept,)
            entries.append((index_key(array.name), (tiling.index_bytes,), _BYTE))
        if array.dtype in CODES:
            entries.append((values_key(array.name), shape, array.dtype))
        else:
            entries.append((values_key(array.name), (*shape, array.dtype.itemsize), _BYTE))
    member = Member(
        path=source.path,
        kind=source.kind,
        head=source.head,
        crc32=crc32,
        deflated=source.deflated,
        tilings=tilings,
    )
    return member, entries


def _tiling_if_smaller(data: NDArray[np.uint8], array: StoredArray) -> tuple[Tiling, int] | None:
    """Return the best tiling and its number of kept elements, or None if it saves no space."""
    itemsize = array.dtype.itemsize
    if itemsize not in (1, 2, 4, 8):
        return None
    words = _words(data, array)
    if (words.size - np.count_nonzero(words)) * itemsize <= _INDEX_ENTRY_BYTES:
        return None
    tiling, kept = find_tiling(words)
    saved = (words.size - kept) * itemsize - tiling.index_bytes
    return (tiling, kept) if saved > _INDEX_ENTRY_BYTES else None


def _words(data: NDArray[np.uint8], array: StoredArray) -> NDArray[Any]:
    """View elements as integers, so that a negative zero is not taken for a removed weight."""
    return data.view(f"u{array.dtype.itemsize}").reshape(array.storage_shape)


def _packed_bytes(source: SourceMember, member: Member) -> Iterator[tuple[str, NDArray[np.uint8]]]:
    """Make the second pass: yield names in the packed file, and the bytes to append to each."""
    crc32 = 0
    for array, data in source.pieces():
        crc32 = zlib.crc32(data.data, crc32)
        if array is None:
            yield HEADS, data
            continue
        if array.name in member.tilings:
            values, index = split(_words(data, array), Tiling(*member.tilings[array.name]))
            data = values.view(np.uint8)
            yield index_key(array.name), index
        yield values_key(array.name), data
    if crc32 != member.crc32:
        raise PrunerError(f"{member.path} changed while it was being packed")
