"""Reads and writes tensors as `.npy`, with one copy between socket and TensorFlow's memory."""

import io
from collections.abc import AsyncIterator, Callable, Mapping
from typing import Any

import numpy as np
from fastapi import Response
from fastapi.responses import StreamingResponse
from numpy.lib import format as npy
from numpy.typing import NDArray

from pruner.api.body import Chunks
from pruner.api.json_format import DTYPES
from pruner.errors import PrunerError
from pruner.formats.npz import parse_npy_header
from pruner.formats.stored_array import CHUNK_BYTES, StoredArray
from pruner.weights.memory import aligned_empty

NPY = "application/x-npy"

_LONGEST_HEADER = 10_000  # NumPy's own limit


async def receive_npy(
    chunks: Chunks, check: Callable[[StoredArray], None]
) -> tuple[StoredArray, NDArray[np.uint8]]:
    """Return the header and the data, for which nothing is allocated until `check` has passed."""
    start = bytearray()
    async for chunk in chunks:
        start += chunk
        if len(start) >= _header_size(start):
            break
    header = _parse_header(start)
    check(header)

    data = aligned_empty((header.nbytes,))
    declared = f"the {header.nbytes} bytes of {header.dtype.name} {list(header.shape)}"
    filled = 0
    rest: bytes | None = bytes(start[header.offset :])
    while rest is not None:
        if filled + len(rest) > header.nbytes:
            raise PrunerError(f"the .npy holds more than {declared} that its header declares")
        data.data[filled : filled + len(rest)] = rest
        filled += len(rest)
        rest = await anext(chunks, None)
    if filled < header.nbytes:
        raise PrunerError(f"the .npy is truncated: it holds {filled} of {declared}")
    return header, data


def _header_size(start: bytearray) -> int:
    """Return the header's size in bytes. Its length field has 2 bytes in version 1, else 4."""
    end = npy.MAGIC_LEN + (2 if start.startswith(npy.magic(1, 0)) else 4)
    return end + min(int.from_bytes(start[npy.MAGIC_LEN : end], "little"), _LONGEST_HEADER)


def _parse_header(start: bytearray) -> StoredArray:
    try:
        header = parse_npy_header(io.BytesIO(start), "the body")
    except PrunerError:
        raise
    except ValueError:  # NumPy's message would quote the body.
        raise PrunerError("the body is not .npy, or its header is truncated or damaged") from None
    if header.dtype.name not in DTYPES:
        raise PrunerError(f"the .npy holds {header.dtype.name}; use one of {', '.join(DTYPES)}")
    return header


def npy_reply(array: NDArray[Any], headers: Mapping[str, str]) -> Response:
    header = io.BytesIO()
    npy.write_array_header_1_0(header, npy.header_data_from_array_1_0(array))
    data = array.reshape(-1).view(np.uint8).data

    async def chunks() -> AsyncIterator[bytes | memoryview]:
        yield header.getvalue()
        for start in range(0, len(data), CHUNK_BYTES):
            yield data[start : start + CHUNK_BYTES]

    length = {"Content-Length": str(header.tell() + len(data))}
    return StreamingResponse(chunks(), headers={**headers, **length}, media_type=NPY)
