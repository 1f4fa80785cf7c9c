"""Reads and writes safetensors headers. The library validates them, but does not expose them."""

import io
import json
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import ml_dtypes
import numpy as np
from safetensors import SafetensorError, safe_open

from pruner.errors import PrunerError
from pruner.formats.stored_array import StoredArray

DTYPES: dict[str, np.dtype[Any]] = {
    code: np.dtype(dtype)
    for code, dtype in {
        "BOOL": np.bool_,
        **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
        **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
        **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
        "C64": np.complex64,
        "BF16": ml_dtypes.bfloat16,
        "F8_E4M3": ml_dtypes.float8_e4m3fn,
        "F8_E5M2": ml_dtypes.float8_e5m2,
    }.items()
}
CODES = {dtype: code for code, dtype in DTYPES.items()}

Entry = tuple[str, tuple[int, ...], np.dtype[Any]]
"""The name, shape and type of a tensor."""
Shapes = Mapping[str, tuple[int, ...]]
Renamed = Mapping[str, str | None]
"""The new name of some tensors, or None for those that are removed."""

_LENGTH_BYTES = 8
_LFS_POINTER = b"version https://git-lfs"


@dataclass(frozen=True)
class Header:
    size: int
    metadata: dict[str, str]
    arrays: dict[str, StoredArray]
    """In the file's order. They fill the rest of the file, without gaps."""


def read_header(path: Path) -> Header:
    """Return the header of a file, once it is known to agree with the file's contents."""
    with path.open("rb") as stream:
        try:
            with safe_open(path, "numpy"):
                return parse_header(stream)
        except SafetensorError as error:
            if stream.read(len(_LFS_POINTER)) == _LFS_POINTER:
                raise PrunerError(f"{path} is a Git LFS pointer; run `git lfs pull`") from error
            raise PrunerError(
                f"{path} is truncated, damaged or not safetensors: {error}"
            ) from error


def parse_header(stream: IO[bytes]) -> Header:
    length = int.from_bytes(stream.read(_LENGTH_BYTES), "little")
    entries = json.loads(stream.read(length))
    metadata = entries.pop("__metadata__", None) or {}
    size = _LENGTH_BYTES + length
    arrays = {}
    for name, entry in sorted(entries.items(), key=lambda item: item[1]["data_offsets"]):
        start, stop = entry["data_offsets"]
        if entry["dtype"] in DTYPES:
            shape, dtype = tuple(entry["shape"]), DTYPES[entry["dtype"]]
        else:  # Rarer quantised types, some narrower than a byte, are carried as their bytes.
            shape, dtype = (stop - start,), DTYPES["U8"]
        arrays[name] = StoredArray(name, shape, dtype, size + start)
    return Header(size, metadata, arrays)


def write_header(
    stream: IO[bytes], tensors: Iterable[Entry], metadata: Mapping[str, str]
) -> dict[str, int]:
    """Write the header for tensors of these shapes and types, and return each one's offset."""
    entries: dict[str, Any] = {}
    end = 0
    # Widest first, so that each tensor is aligned for readers that map the file.
    for name, shape, dtype in sorted(tensors, key=lambda tensor: -tensor[2].itemsize):
        start, end = end, end + StoredArray(name, shape, dtype, end).nbytes
        entries[name] = {"dtype": CODES[dtype], "shape": shape, "data_offsets": (start, end)}
    size = stream.write(_encode({"__metadata__": metadata, **entries}))
    return {name: size + entry["data_offsets"][0] for name, entry in entries.items()}


def resize_header(head: bytes, shapes: Shapes, renamed: Renamed) -> bytes:
    """Return a header in which some tensors have new shapes or names, and the rest close up."""
    entries = json.loads(head[_LENGTH_BYTES:])
    end = 0
    for name, array in parse_header(io.BytesIO(head)).arrays.items():
        if renamed.get(name, name) is None:
            continue
        entry, nbytes = entries[name], array.nbytes
        if name in shapes:
            entry["shape"] = [int(size) for size in shapes[name]]
            nbytes = math.prod(entry["shape"]) * DTYPES[entry["dtype"]].itemsize
        entry["data_offsets"], end = (end, end + nbytes), end + nbytes
    return _encode(with_new_names(entries, renamed))


def with_new_names(entries: Mapping[str, Any], renamed: Renamed) -> dict[str, Any]:
    return {new: x for name, x in entries.items() if (new := renamed.get(name, name)) is not None}


def _encode(entries: Mapping[str, Any]) -> bytes:
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-len(text) % _LENGTH_BYTES)
    return len(text).to_bytes(_LENGTH_BYTES, "little") + text
