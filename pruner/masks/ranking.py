"""Finds the lowest blocks of many tensors exactly, from small summaries of their scores.

Scores are asked for several times and never held, so they can be streamed from a file or lie
on other machines. Summaries are whole numbers in float64, whose sums are exact in any order.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import tensorflow as tf

from pruner.masks.arrays import bits
from pruner.masks.selection import as_float64
from pruner.recipes.plan import Target

ScoreFunction = Callable[[Target], tf.Tensor]
MapFunction = Callable[[Sequence[Target], ScoreFunction], Any]
"""Summarises the scores of some targets. It can be pickled."""
Mapper = Callable[[MapFunction, Sequence[Target]], Iterable[Any]]
"""Splits targets into groups in any way, and gives the answer of each group, in any order."""

_DIGIT_BITS = 16
_DIGITS = 1 << _DIGIT_BITS
_PIECE = 1 << 18  # scores handled at once when eager, which bounds the temporaries


def local_mapper(scores_of: ScoreFunction) -> Mapper:
    """The survey of scores that this process can compute."""
    return lambda function, targets: [function(targets, scores_of)]


def lowest_blocks(
    targets: Sequence[Target], mapper: Mapper, weights: tf.Tensor
) -> tuple[dict[str, tf.Tensor], tf.Tensor]:
    """Find the lowest blocks of all `targets` that come nearest to holding `weights` weights.

    Returns their number in each target, and the weights in them. Ties go in the targets' order.
    """
    cutoff, left = _find_cutoff(targets, mapper, weights)
    tallies: dict[str, tuple[tf.Tensor, tf.Tensor]] = {}
    for answer in mapper(partial(_tallies, cutoff), targets):
        tallies |= answer

    def some_ties(target: Target, left: tf.Tensor) -> tf.Tensor:
        (answer,) = mapper(partial(_first_ties, cutoff, left), [target])
        return answer

    counts, removed = {}, as_float64(0)
    for target in targets:
        below, tied = tallies[target.name]
        # The budget ends among the ties of at most one target, which needs another look.
        all_or_none = partial(tf.multiply, tied, as_float64(left > 0))
        ends_here = (left > 0) & (left < tied[1])
        gone = below + tf.cond(ends_here, partial(some_ties, target, left), all_or_none)
        counts[target.name], removed, left = gone[0], removed + gone[1], left - tied[1]
    return counts, removed


def _find_cutoff(
    targets: Sequence[Target], mapper: Mapper, weights: tf.Tensor
) -> tuple[tf.Tensor, tf.Tensor]:
    """The bits of the highest score that goes, and the weights to take from those tied with it.

    Each pass histograms the next digit of the scores' bit patterns.
    """
    dtype = tf.float64 if any(t.info.dtype == "float64" for t in targets) else tf.float32
    cutoff, left = bits(tf.zeros([], dtype)), weights
    for shift in reversed(range(0, 8 * dtype.size, _DIGIT_BITS)):
        histogram = sum(mapper(partial(_histogram, cutoff, shift), targets))
        passed = tf.cumsum(histogram) < tf.minimum(left, tf.reduce_sum(histogram))
        cutoff += tf.reduce_sum(tf.cast(passed, cutoff.dtype)) * (1 << shift)
        left -= tf.reduce_sum(histogram * as_float64(passed))
    return cutoff, left


def _histogram(
    cutoff: tf.Tensor, shift: int, targets: Sequence[Target], scores_of: ScoreFunction
) -> tf.Tensor:
    histogram = tf.zeros([_DIGITS], tf.float64)
    for target in targets:
        for above, sizes in _pieces(target, scores_of, cutoff):
            # A score outside the range found so far gets a negative digit, which is dropped.
            digit = tf.bitwise.right_shift(above, shift)
            digit = tf.where(digit < _DIGITS, digit, -1)
            histogram += tf.math.unsorted_segment_sum(sizes, digit, _DIGITS)
    return histogram


def _tallies(
    cutoff: tf.Tensor, targets: Sequence[Target], scores_of: ScoreFunction
) -> dict[str, tuple[tf.Tensor, tf.Tensor]]:
    """For each target, what lies below the cut and what is tied with it."""
    tallies = {}
    for target in targets:
        below = tied = as_float64([0, 0])
        for above, sizes in _pieces(target, scores_of, cutoff):
            below += _blocks_and_weights(above < 0, sizes)
            tied += _blocks_and_weights(above == 0, sizes)
        tallies[target.name] = below, tied
    return tallies


def _first_ties(
    cutoff: tf.Tensor, left: tf.Tensor, targets: Sequence[Target], scores_of: ScoreFunction
) -> tf.Tensor:
    """Tied blocks go in order, for as long as that brings their weights nearer to `left`."""
    (target,) = targets
    gone = as_float64([0, 0])
    for above, sizes in _pieces(target, scores_of, cutoff):
        tied = sizes * as_float64(above == 0)
        gone += _blocks_and_weights((above == 0) & (tf.cumsum(tied) - tied / 2 < left), sizes)
        left -= tf.reduce_sum(tied)
    return gone


def _blocks_and_weights(chosen: tf.Tensor, sizes: tf.Tensor) -> tf.Tensor:
    ones = as_float64(chosen)
    return tf.stack([tf.reduce_sum(ones), tf.reduce_sum(ones * sizes)])


def _pieces(
    target: Target, scores_of: ScoreFunction, cutoff: tf.Tensor
) -> Iterator[tuple[tf.Tensor, tf.Tensor]]:
    """Yield how far the bits of each block's score lie above `cut`, and its number of weights."""
    heights, widths = target.grid.block_sizes()
    scores = tf.reshape(scores_of(target), [len(heights), len(widths)])
    dtype = tf.float64 if cutoff.dtype == tf.int64 else tf.float32
    step = max(1, _PIECE // len(widths)) if tf.executing_eagerly() else len(heights)
    for start in range(0, len(heights), step):
        above = bits(tf.cast(scores[start : start + step], dtype)) - cutoff
        sizes = as_float64(heights[start : start + step, None]) * as_float64(widths)
        yield tf.reshape(above, [-1]), tf.reshape(sizes, [-1])
