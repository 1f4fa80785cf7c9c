"""Arrays whose memory TensorFlow can adopt without a copy."""

import math
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

ALIGNMENT = 64  # bytes; TensorFlow's kernels abort on less


def aligned_empty(shape: tuple[int, ...], dtype: DTypeLike = np.uint8) -> NDArray[Any]:
    buffer = np.empty(math.prod(shape) * np.dtype(dtype).itemsize + ALIGNMENT, np.uint8)
    return np.ndarray(shape, dtype, buffer, offset=-buffer.ctypes.data % ALIGNMENT)


def aligned_copy(values: NDArray[Any]) -> NDArray[Any]:
    """Return an aligned copy in row-major order and native byte order."""
    copy = aligned_empty(values.shape, values.dtype.newbyteorder("="))
    copy[...] = values
    return copy
