"""Arrays that lie in a file as plain bytes, as those of safetensors and `.npy` do."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from pruner.errors import PrunerError
from pruner.weights.memory import aligned_copy, aligned_empty

CHUNK_BYTES = 1 << 20


@dataclass(frozen=True)
class StoredArray:
    name: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    offset: int
    """Where its bytes begin in the file."""
    fortran: bool = False

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def storage_shape(self) -> tuple[int, ...]:
        """The shape whose row-major order is the order of the bytes."""
        return self.shape[::-1] if self.fortran else self.shape

    def decode(self, data: NDArray[np.uint8]) -> NDArray[Any]:
        """Return the values in row-major order and native byte order, copying only if needed."""
        values = np.ndarray(self.shape, self.dtype, data, order="F" if self.fortran else "C")
        return values if values.flags.c_contiguous and self.dtype.isnative else aligned_copy(values)

    def encode(self, values: NDArray[Any]) -> NDArray[np.uint8]:
        """Return the bytes that store `values` in this array's place."""
        stored = values.astype(self.dtype, casting="equiv", copy=False).reshape(self.shape)
        return stored.ravel("F" if self.fortran else "C").view(np.uint8)


def read_bytes(stream: IO[bytes], count: int) -> NDArray[np.uint8]:
    data = aligned_empty((count,))
    for start in range(0, count, CHUNK_BYTES):
        chunk = data[start : start + CHUNK_BYTES]
        if stream.readinto(chunk) < chunk.size:  # type: ignore[attr-defined]
            raise PrunerError(f"{stream.name} is truncated")
    return data


def read_chunks(stream: IO[bytes], count: int) -> Iterator[NDArray[np.uint8]]:
    for start in range(0, count, CHUNK_BYTES):
        yield read_bytes(stream, min(CHUNK_BYTES, count - start))
