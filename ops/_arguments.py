"""Checks that every op shares. Each message names the op, the argument and the shapes."""

import math
import operator
from collections.abc import Sequence
from typing import Any, TypeAlias

import tensorflow as tf

# A size is a Python int when it is known while tracing, and a scalar int64 tensor otherwise.
Size: TypeAlias = Any
StaticShape: TypeAlias = Sequence[int | None]

# TensorFlow counts a tensor's bytes in an int64, and an element takes up to 32 of them.
MOST_ELEMENTS = 1 << 57


def as_tensor(op: str, name: str, value: Any) -> tf.Tensor:
    tensor = tf.convert_to_tensor(value)
    if tensor.shape.rank is None:
        raise ValueError(f"{op}: the rank of {name} must be known; set it with tf.ensure_shape")
    return tensor


def sizes_of(x: tf.Tensor) -> list[Size]:
    if x.shape.is_fully_defined():
        return list(x.shape)
    at_run_time = tf.unstack(tf.shape(x, out_type=tf.int64))
    return [at_run_time[axis] if size is None else size for axis, size in enumerate(x.shape)]


def integers(op: str, name: str, values: Any) -> tuple[int, ...]:
    """Read a sequence of integers that must be known while tracing."""
    try:
        known = tf.get_static_value(values) if tf.is_tensor(values) else values
        return tuple(map(operator.index, known))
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


def check_indexable(op: str, cause: str, shape: StaticShape) -> None:
    if math.prod(size or 1 for size in shape) > MOST_ELEMENTS:
        raise ValueError(f"{op}: {cause} gives shape {list(shape)}, which is too large to index")
