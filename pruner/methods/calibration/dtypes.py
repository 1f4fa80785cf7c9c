"""Converts between the types that weights are stored in and the wider ones they are fitted in."""

import tensorflow as tf

from pruner.ops.pooling import wide_type


def widened(values: tf.Tensor) -> tf.Tensor:
    """Cast half precision and integers to float32. Wider floats stay as they are."""
    return tf.cast(values, wide_type(values.dtype))


def narrowed(values: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
    """Cast to `dtype`, clipping what would overflow to infinity."""
    largest = float(dtype.max)
    return tf.cast(tf.clip_by_value(values, -largest, largest), dtype)
