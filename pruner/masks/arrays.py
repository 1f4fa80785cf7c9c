"""Moves weights between NumPy and TensorFlow without copying them, where that is possible."""

from typing import Any

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from pruner.ops._dispatch import SMALLEST_COMPILED
from pruner.tensors import FLOAT_TYPES

_ALIGNMENT = 64  # bytes; TensorFlow's kernels abort on less


def as_tensor(values: Any) -> tf.Tensor:
    """Convert anything array-like. The result may share memory with a NumPy array."""
    if not isinstance(values, np.ndarray):
        return tf.convert_to_tensor(values)
    if not values.dtype.isnative:
        values = values.astype(values.dtype.newbyteorder("="))
    shareable = values.size >= SMALLEST_COMPILED and values.dtype.name in FLOAT_TYPES
    if not (shareable and tf.executing_eagerly()):
        return tf.convert_to_tensor(values)
    if values.ctypes.data % _ALIGNMENT or not (
        values.flags.c_contiguous and values.flags.writeable
    ):
        values = _aligned_copy(values)
    # As integers, because NumPy cannot export bfloat16.
    capsule = values.view(f"i{values.itemsize}").__dlpack__()
    return tf.bitcast(tf.experimental.dlpack.from_dlpack(capsule), values.dtype.name)


def on_host(tensor: tf.Tensor) -> NDArray[Any]:
    """A read-only view of an eager tensor; `Tensor.numpy()` would copy it."""
    if tensor.dtype == tf.bfloat16:
        return on_host(tf.bitcast(tensor, tf.int16)).view(tensor.dtype.as_numpy_dtype)
    return np.asarray(tensor)


def bits(x: tf.Tensor) -> tf.Tensor:
    """The bit patterns of floats. Those of scores, which are never negative, sort as they do."""
    return tf.bitcast(x, {2: tf.int16, 4: tf.int32, 8: tf.int64}[x.dtype.size])


def _aligned_copy(values: NDArray[Any]) -> NDArray[Any]:
    # NumPy asks for huge pages, which makes this twice as fast as TensorFlow's own copy.
    buffer = np.empty(values.nbytes + _ALIGNMENT, np.uint8)
    start = -buffer.ctypes.data % _ALIGNMENT
    copy = buffer[start : start + values.nbytes].view(values.dtype).reshape(values.shape)
    copy[...] = values
    return copy
