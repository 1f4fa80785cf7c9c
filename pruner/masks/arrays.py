"""Moves weights between NumPy and TensorFlow without copying them, where that is possible."""

from typing import Any

import ml_dtypes
import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from pruner.ops.dispatch import SMALLEST_COMPILED
from pruner.weights.memory import ALIGNMENT, aligned_copy
from pruner.weights.tensors import FLOAT_TYPES


def as_tensor(values: Any) -> tf.Tensor:
    """Convert anything array-like. The result may share memory with a NumPy array."""
    if not isinstance(values, np.ndarray):
        return tf.convert_to_tensor(values)
    if not values.dtype.isnative:
        values = aligned_copy(values)
    shareable = values.size >= SMALLEST_COMPILED and values.dtype.name in (*FLOAT_TYPES, "bool")
    if not (shareable and tf.executing_eagerly()):
        return tf.convert_to_tensor(values)
    if values.ctypes.data % ALIGNMENT or not (values.flags.c_contiguous and values.flags.writeable):
        values = aligned_copy(values)  # In huge pages, and so twice as fast as TensorFlow's copy.
    if values.dtype == ml_dtypes.bfloat16:  # NumPy cannot export it.
        raw = tf.experimental.dlpack.from_dlpack(values.view(np.int16).__dlpack__())
        return tf.bitcast(raw, tf.bfloat16)
    return tf.experimental.dlpack.from_dlpack(values.__dlpack__())


def on_host(tensor: tf.Tensor) -> NDArray[Any]:
    """A read-only view of an eager tensor; `Tensor.numpy()` would copy it."""
    if tensor.dtype != tf.bfloat16:
        return np.asarray(tensor)
    return np.ndarray(tensor.shape, ml_dtypes.bfloat16, on_host(bits(tensor)))


def bits(x: tf.Tensor) -> tf.Tensor:
    """The bit patterns of floats. Those of scores, which are never negative, sort as they do."""
    return tf.bitcast(x, {2: tf.int16, 4: tf.int32, 8: tf.int64}[x.dtype.size])
