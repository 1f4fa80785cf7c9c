"""Between the types that weights are stored in and those that they are fitted in."""

import tensorflow as tf

from pruner.ops.pooling import wide_type


def widened(values: tf.Tensor) -> tf.Tensor:
    """Half precision and integers as float32."""
    return tf.cast(values, wide_type(values.dtype))


def narrowed(values: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
    largest = float(dtype.max)
    return tf.cast(tf.clip_by_value(values, -largest, largest), dtype)
