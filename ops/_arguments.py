"""Checks that every op shares. Each message names the op, the argument and the shapes."""

import math
import operator
from typing import Any

import numpy as np
import tensorflow as tf

from pruner.ops.shapes import Size, StaticShape

# The address space of a 64-bit process, and far enough below int64 that sizes do not overflow.
MOST_ELEMENTS = 1 << 48
# TensorFlow's kernels need their memory to start at a multiple of this many bytes.
_ALIGNMENT = 64


def as_tensor(op: str, name: str, value: Any, dtype_hint: tf.DType | None = None) -> tf.Tensor:
    tensor = tf.convert_to_tensor(value, dtype_hint=dtype_hint)
    if tensor.shape.rank is None:
        raise ValueError(f"{op}: the rank of {name} must be known; set it with tf.ensure_shape")
    return tensor


def from_numpy(array: np.ndarray[Any, Any]) -> tf.Tensor:
    """Copy an array once, where `tf.convert_to_tensor` makes two copies and keeps both."""
    dtype = array.dtype.newbyteorder("=")  # Scans are often stored big-endian.
    if not (tf.executing_eagerly() and array.size and np.issubdtype(dtype, np.number)):
        return tf.convert_to_tensor(np.asarray(array, dtype))
    memory = np.empty(array.nbytes + _ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % _ALIGNMENT
    copy = memory[start : start + array.nbytes].view(dtype).reshape(array.shape)
    copy[...] = array
    return tf.experimental.dlpack.from_dlpack(copy.__dlpack__())


def check_numbers(op: str, name: str, x: tf.Tensor) -> None:
    if not (x.dtype.is_floating or x.dtype.is_integer or x.dtype.is_complex):
        raise ValueError(f"{op}: {name} must hold numbers, got {x.dtype.name}")


def read_size(op: str, name: str, value: Any) -> Size:
    """Read an integer, or a tensor with one element."""
    if tf.is_tensor(value):
        value = tf.convert_to_tensor(value)
        if value.dtype.is_integer and value.shape.num_elements() in (1, None):
            constant = tf.get_static_value(value)
            if constant is None:
                return tf.cast(tf.reshape(value, []), tf.int64)
            value = constant
    try:
        return operator.index(value.item() if getattr(value, "size", None) == 1 else value)
    except TypeError:
        raise ValueError(f"{op}: {name} must be one integer, got {value!r}") from None


def read_sizes(op: str, name: str, values: Any, count: int, what_for: str) -> list[Size]:
    """Read `count` integers from a vector, or from a sequence of integers and tensors."""
    if tf.is_tensor(values) and values.shape.is_compatible_with([count]):
        values = _elements(tf.convert_to_tensor(values), count)
    if tf.is_tensor(values) or not _has_length(values, count):
        raise ValueError(f"{op}: {name} needs one integer for {what_for}, got {values}")
    return [read_size(op, f"each of {name}", value) for value in values]


def _elements(vector: tf.Tensor, count: int) -> list[Any]:
    """Split a vector, keeping whatever is known of it while tracing."""
    constants = tf.get_static_value(vector, partial=True)
    if constants is None and vector.op.type == "Shape":
        constants = vector.op.inputs[0].shape or None
    if constants is None:
        return list(tf.unstack(vector, count))
    return [vector[i] if constant is None else constant for i, constant in enumerate(constants)]


def _has_length(values: Any, count: int) -> bool:
    try:
        return len(values) == count
    except TypeError:
        return False


def integers(op: str, name: str, values: Any) -> tuple[int, ...]:
    """Read a sequence of integers that must be known while tracing."""
    try:
        constants = tf.get_static_value(values) if tf.is_tensor(values) else values
        return tuple(map(operator.index, constants))
    except TypeError:
        raise ValueError(f"{op}: {name} must be constant integers, got {values!r}") from None


def block_dims_for(op: str, block_dims: Any, shape: StaticShape) -> tuple[int, ...]:
    dims = integers(op, "block_dims", block_dims)
    if len(dims) != len(shape) or any(dim < 1 for dim in dims):
        raise ValueError(
            f"{op}: block_dims needs one positive size for each axis of shape {list(shape)}, "
            f"got {list(dims)}"
        )
    return dims


def check_indexable(op: str, cause: str, factors: StaticShape) -> None:
    """Refuse an output whose sizes, empty and unknown ones aside, multiply past the limit."""
    if math.prod(factor or 1 for factor in factors) > MOST_ELEMENTS:
        raise ValueError(f"{op}: the output for {cause} is too large to index")
