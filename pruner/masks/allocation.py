"""Shares a budget of weights among tensors, in whole blocks."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import tensorflow as tf

from pruner.masks.arrays import bits
from pruner.masks.selection import as_float64
from pruner.plan import Plan, Target

ScoresOf = Callable[[Target], tf.Tensor]

_DIGIT_BITS = 16
_PIECE = 1 << 18  # scores handled at once when eager, which bounds the temporaries


def allocate(
    plan: Plan, scores_of: ScoresOf, ramp: Callable[[float], Any] = lambda final: final
) -> dict[str, Any]:
    """Return the share of blocks to remove from each target that has a sparsity.

    Pass each to `select_blocks` as its `amount`. `scores_of` may be called several times for
    a target and its result is never held, so a checkpoint can be streamed. `ramp` turns a final
    sparsity into the present one, a number or a scalar tensor.
    """
    shares = {
        name: ramp(target.options.sparsity)
        for name, target in plan.targets.items()
        if target.options.sparsity is not None
    }
    budget = plan.budget
    if not budget:
        return shares
    if plan.recipe.allocation == "global":
        weights = as_float64(shares[budget[0].name]) * sum(t.grid.weights for t in budget)
        counts, _ = _lowest_blocks(budget, scores_of, weights)
    else:
        counts = _rounded_with_carry(budget, scores_of, shares)
    return shares | {t.name: counts[t.name] / t.grid.blocks for t in budget}


def _rounded_with_carry(
    targets: Sequence[Target], scores_of: ScoresOf, shares: dict[str, Any]
) -> dict[str, tf.Tensor]:
    """Round each tensor's share to whole blocks, and let those with finer blocks make up for it."""
    counts, carry = {}, as_float64(0)
    for target in sorted(targets, key=lambda t: -t.grid.weights / t.grid.blocks):
        grid = target.grid
        if target.options.sparsity == 0:
            counts[target.name] = as_float64(0)
            continue
        wanted = as_float64(shares[target.name]) * grid.weights + carry
        if grid.has_edge_blocks:
            count, removed = _lowest_blocks([target], scores_of, wanted)
            counts |= count
        else:
            size = grid.weights // grid.blocks
            counts[target.name] = tf.clip_by_value(tf.round(wanted / size), 0, grid.blocks)
            removed = counts[target.name] * size
        carry = wanted - removed
    return counts


def _lowest_blocks(
    targets: Sequence[Target], scores_of: ScoresOf, weights: tf.Tensor
) -> tuple[dict[str, tf.Tensor], tf.Tensor]:
    """Find the lowest blocks of all `targets` that come nearest to holding `weights` weights.

    Returns their number in each target, and the weights in them. Each pass histograms the next
    digit of the scores' bit patterns, so memory does not grow with the number of blocks.
    """
    dtype = tf.float64 if any(t.info.dtype == "float64" for t in targets) else tf.float32
    digits = 1 << _DIGIT_BITS

    def pieces(target: Target) -> Iterator[tuple[tf.Tensor, tf.Tensor]]:
        heights, widths = target.grid.block_sizes()
        scores = tf.reshape(scores_of(target), [len(heights), len(widths)])
        step = max(1, _PIECE // len(widths)) if tf.executing_eagerly() else len(heights)
        for start in range(0, len(heights), step):
            keys = bits(tf.cast(scores[start : start + step], dtype))
            sizes = as_float64(heights[start : start + step, None]) * as_float64(widths)
            yield tf.reshape(keys, [-1]), tf.reshape(sizes, [-1])

    cut, left = bits(tf.zeros([], dtype)), weights
    for shift in reversed(range(0, 8 * dtype.size, _DIGIT_BITS)):
        histogram = tf.zeros([digits], tf.float64)
        for target in targets:
            for keys, sizes in pieces(target):
                # A key outside the range found so far gets a negative digit, which is dropped.
                digit = tf.bitwise.right_shift(keys - cut, shift)
                digit = tf.where(digit < digits, digit, -1)
                histogram += tf.math.unsorted_segment_sum(sizes, digit, digits)
        passed = tf.cumsum(histogram) < tf.minimum(left, tf.reduce_sum(histogram))
        cut += tf.reduce_sum(tf.cast(passed, cut.dtype)) * (1 << shift)
        left -= tf.reduce_sum(histogram * tf.cast(passed, tf.float64))

    counts, removed = {}, as_float64(0)
    for target in targets:
        counts[target.name] = as_float64(0)
        for keys, sizes in pieces(target):
            tied = sizes * tf.cast(keys == cut, tf.float64)
            # A tied block goes if that brings the total nearer to the budget.
            goes = (keys < cut) | ((keys == cut) & (tf.cumsum(tied) - tied / 2 < left))
            counts[target.name] += tf.reduce_sum(tf.cast(goes, tf.float64))
            removed += tf.reduce_sum(sizes * tf.cast(goes, tf.float64))
            left -= tf.reduce_sum(tied)
    return counts, removed
