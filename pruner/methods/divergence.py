"""How far one model's outputs lie from another's, without labels."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from pruner.data.runnable import Task

_LEAST_PROBABILITY = 1e-12


def divergence(task: Task, dense: Sequence[Any], pruned: Sequence[Any]) -> tf.Tensor:
    """Kullback-Leibler for classes and tokens, and otherwise the relative squared error."""
    pairs = [
        (tf.cast(a, tf.float32), tf.cast(b, tf.float32))
        for a, b in zip(dense, pruned, strict=True)
        if tf.as_dtype(a.dtype).is_floating
    ]
    return sum(_between(task if index == 0 else "other", *pair) for index, pair in enumerate(pairs))


def relative_squared_error(dense: tf.Tensor, pruned: tf.Tensor) -> tf.Tensor:
    return tf.math.divide_no_nan(tf.nn.l2_loss(pruned - dense), tf.nn.l2_loss(dense))


def _between(task: Task, dense: tf.Tensor, pruned: tf.Tensor) -> tf.Tensor:
    if task == "embedding":
        return relative_squared_error(*(tf.nn.l2_normalize(y, -1) for y in (dense, pruned)))
    if task == "probabilities" and _sums_to_one(dense):
        dense, pruned = (tf.math.log(y + _LEAST_PROBABILITY) for y in (dense, pruned))
    elif task not in ("logits", "language") or dense.shape[-1] == 1:
        return relative_squared_error(dense, pruned)
    wanted, found = tf.nn.log_softmax(dense), tf.nn.log_softmax(pruned)
    return tf.reduce_mean(tf.reduce_sum(tf.exp(wanted) * (wanted - found), axis=-1))


def _sums_to_one(probabilities: tf.Tensor) -> bool:
    """Sigmoids do not."""
    return bool(tf.reduce_max(tf.abs(tf.reduce_sum(probabilities, axis=-1) - 1)) < 0.02)
