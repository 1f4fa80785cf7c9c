"""Where tensors lie, and how they move between NumPy and TensorFlow without a copy."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any, cast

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
        stored = values if hasattr(values, "device") else getattr(values, "value", None)  # Keras
        with on_device_of(stored):  # Reading a variable would move it to the default device.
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


def is_on_host(tensor: tf.Tensor) -> bool:
    """Whether this is an eager tensor on the first CPU device, where NumPy may work on it."""
    return bool(tf.executing_eagerly() and tensor.device.endswith("/device:CPU:0"))


def on_device_of(tensor: tf.Tensor) -> AbstractContextManager[Any]:
    """Run eager ops on the device that holds `tensor`. In a graph, the caller places them."""
    if tf.executing_eagerly() and isinstance(tensor, tf.Tensor | tf.Variable):
        return cast(AbstractContextManager[Any], tf.device(tensor.device))
    return nullcontext()


def count_true(flags: tf.Tensor) -> int:
    """Count the True values of an eager tensor, on its own device."""
    if is_on_host(flags):
        return int(np.count_nonzero(on_host(flags)))
    with on_device_of(flags):
        return int(tf.math.count_nonzero(flags))


def on_host(tensor: tf.Tensor) -> NDArray[Any]:
    """An eager tensor as a read-only array, which is a copy only if it lies on another device."""
    if tensor.dtype != tf.bfloat16:
        return np.asarray(tensor)
    return np.ndarray(tensor.shape, ml_dtypes.bfloat16, on_host(bits(tensor)))


def bits(x: tf.Tensor) -> tf.Tensor:
    """The bit patterns of floats. Those of scores, which are never negative, sort as they do."""
    return tf.bitcast(x, {2: tf.int16, 4: tf.int32, 8: tf.int64}[x.dtype.size])
