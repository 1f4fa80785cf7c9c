"""Shapes whose sizes may be known while tracing, or only when the graph runs."""

from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

import tensorflow as tf

# A size is a Python int when it is known while tracing, and a scalar int64 tensor otherwise.
Size: TypeAlias = Any
StaticShape: TypeAlias = Sequence[int | None]


def sizes_of(x: tf.Tensor) -> list[Size]:
    """Return the size of each axis of `x`, whose rank must be known."""
    if x.shape.is_fully_defined():
        return list(x.shape)
    at_run_time = tf.unstack(tf.shape(x, out_type=tf.int64))
    return [at_run_time[axis] if size is None else size for axis, size in enumerate(x.shape)]


def as_sizes(sizes: Sequence[Any]) -> tf.Tensor:
    """Pack sizes, known or not, into one int64 tensor."""
    return tf.convert_to_tensor(sizes, tf.int64)


def known(sizes: Iterable[Size]) -> list[int | None]:
    """Return the sizes as a static shape, with None for each that is a tensor."""
    return [size if isinstance(size, int) else None for size in sizes]
