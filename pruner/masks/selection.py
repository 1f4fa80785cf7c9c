"""Chooses the blocks to keep. Among equal scores, the first in the canonical view goes first."""

import math
from typing import Any

import numpy as np
import tensorflow as tf

from pruner.masks import host
from pruner.masks.arrays import as_tensor, bits, is_on_host, on_device_of, on_host
from pruner.ops.dispatch import fused
from pruner.ops.pooling import wide_type
from pruner.ops.shapes import sizes_of
from pruner.recipes.options import MaskOptions


def select_blocks(scores: tf.Tensor, options: MaskOptions, amount: Any = None) -> tf.Tensor:
    """Return True for each kept block of `scores`, which is `[positions, inputs, outputs]`.

    `amount`, a number or a scalar tensor, takes the place of the options' sparsity or threshold.
    """
    with on_device_of(scores):
        if options.pattern:
            kept, group = options.kept_and_group
            group = min(group, scores.shape[1] or group)  # The rest of it would be all padding.
            return _best_of_each_group(scores, kept=kept, group=group)
        if options.threshold is not None:
            threshold = options.threshold if amount is None else amount
            return _at_least(scores, as_float64(threshold))
        sparsity: Any = options.sparsity if amount is None else amount
        if is_on_host(scores) and not options.balanced:
            return as_tensor(host.remove_lowest(on_host(scores), float(sparsity)).kept)
        return _remove_lowest(scores, as_float64(sparsity), balanced=options.balanced)


def lowest_kept(scores: tf.Tensor, kept: tf.Tensor) -> Any:
    """The lowest kept score, as a number or a scalar tensor. Infinity if nothing is kept."""
    if is_on_host(scores):
        return host.lowest_kept(on_host(scores), on_host(kept))
    with on_device_of(scores):
        return tf.reduce_min(tf.where(kept, scores, tf.constant(math.inf, scores.dtype)))


def threshold_of(scores: tf.Tensor, kept: tf.Tensor) -> float | None:
    """The lowest kept score of eager tensors, for a report. None if nothing is kept."""
    lowest = float(lowest_kept(scores, kept))
    return lowest if math.isfinite(lowest) else None


def as_float64(value: Any) -> tf.Tensor:
    """Convert to float64. `tf.cast` alone would first round a Python float to float32."""
    return tf.cast(tf.convert_to_tensor(value, dtype_hint=tf.float64), tf.float64)


@fused
def _at_least(scores: tf.Tensor, threshold: tf.Tensor) -> tf.Tensor:
    dtype = wide_type(scores.dtype)
    return bits(tf.cast(scores, dtype)) >= bits(tf.cast(threshold, dtype))


@fused
def _best_of_each_group(scores: tf.Tensor, *, kept: int, group: int) -> tf.Tensor:
    positions, inputs, outputs = sizes_of(scores)
    groups = (inputs + group - 1) // group
    # Padding scores lowest, so a short last group keeps up to `kept` real blocks.
    keys = tf.pad(bits(scores), [[0, 0], [0, groups * group - inputs], [0, 0]], constant_values=-1)
    keys = tf.reshape(keys, [positions * groups, group, outputs])
    place = np.arange(group)[:, None]
    beaten_by = 0
    for at, rival in enumerate(tf.split(keys, group, axis=1)):
        beaten_by += tf.cast((rival > keys) | ((rival == keys) & (at > place)), tf.int32)
    return tf.reshape(beaten_by < kept, [positions, groups * group, outputs])[:, :inputs]


@fused
def _remove_lowest(scores: tf.Tensor, sparsity: tf.Tensor, *, balanced: bool) -> tf.Tensor:
    """Select on the device by bisection: XLA has no partition, and its sort is far slower."""
    shape = sizes_of(scores)
    columns = shape[2] if balanced else 1
    rows = math.prod(shape) // columns
    keys = tf.reshape(bits(scores), [rows, columns])
    counter = tf.int64 if keys.dtype == tf.int64 else tf.int32
    count = tf.cast(tf.round(sparsity * tf.cast(rows, tf.float64)), counter)

    def total(flags: tf.Tensor) -> tf.Tensor:
        return tf.reduce_sum(tf.cast(flags, counter), axis=0)

    def try_bit(cutoff: tf.Tensor, bit: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        return tf.where(total(keys < cutoff + bit) < count, cutoff + bit, cutoff), bit // 2

    width = 8 * keys.dtype.size - 1
    start = (tf.zeros([columns], keys.dtype), tf.constant(1 << (width - 1), keys.dtype))
    cutoff, _ = tf.while_loop(lambda _, bit: bit > 0, try_bit, start, maximum_iterations=width)
    tied = keys == cutoff
    tie_goes = tf.cumsum(tf.cast(tied, counter), axis=0) <= count - total(keys < cutoff)
    return tf.reshape((keys > cutoff) | (tied & ~tie_goes), shape)
