"""Removes the positions of padding from a tensor, given a mask of its leading axes."""

import tensorflow as tf


def without_padding(x: tf.Tensor, mask: tf.Tensor | None) -> tf.Tensor:
    """Turn `[batch, tokens, ...]` into `[1, real tokens, ...]`, for a `mask` of `[batch, tokens]`.

    The mask may cover any number of leading axes. One that has another shape than those axes is
    not this tensor's, and then all positions count as real.
    """
    if mask is None:
        return x
    rank = mask.shape.rank
    leading, others = tf.shape(x)[:rank], tf.shape(x)[rank:]
    count = tf.reduce_prod(leading)
    is_real = tf.cond(
        tf.reduce_all(leading == tf.shape(mask)),
        lambda: tf.reshape(tf.cast(mask, tf.bool), [-1]),
        lambda: tf.ones([count], tf.bool),
    )
    rows = tf.gather(tf.reshape(x, tf.concat([[count], others], 0)), tf.where(is_real)[:, 0])
    return rows[(tf.newaxis,) * (rank - 1)]
