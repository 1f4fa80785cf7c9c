"""Finds the lowest blocks of many tensors exactly, from histograms of their scores.

A score's key is its bit pattern as an integer, and keys sort as the scores do. The first pass
counts each tensor's keys by their top 16 bits. Each further pass splits the one bin that holds the
cutoff by the next 16 bits. So 16-bit scores are read once, and float32 scores twice. Only the
histograms are held, so scores can be streamed from a file or lie on other machines.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from pruner.masks import host
from pruner.masks.arrays import bits, is_on_host, on_device_of, on_host
from pruner.masks.host import DIGIT_BITS
from pruner.masks.selection import as_float64
from pruner.recipes.plan import Target
from pruner.weights.layout import Grid

ScoreFunction = Callable[[Target], tf.Tensor]
"""Gives a target's scores. Their order matters only if the target has edge blocks."""
MapFunction = Callable[[Sequence[Target], ScoreFunction], Any]
"""Summarises the scores of some targets. It can be pickled."""
Mapper = Callable[[MapFunction, Sequence[Target]], Iterable[Any]]
"""Splits targets into groups in any way, and gives the answer of each group, in any order."""

_DIGITS = 1 << DIGIT_BITS
_FEWEST_COUNTED = 1 << 12  # Fewer scores than this take no more room than their histogram.


class _Bins(NamedTuple):
    """A histogram of the scores of some blocks that all have the same size."""

    keys: tf.Tensor
    """The lowest key of each bin."""
    blocks: tf.Tensor
    """How many blocks each bin holds, or a scalar if all hold as many. Whole numbers in float64."""
    block_size: int
    is_exact: bool
    """Whether each bin holds just one key, so that it never needs to be split."""

    def blocks_where(self, chosen: tf.Tensor) -> tf.Tensor:
        return tf.reduce_sum(as_float64(chosen) * self.blocks)


def local_mapper(scores_of: ScoreFunction) -> Mapper:
    """Return a mapper for scores that this process can compute."""
    return lambda function, targets: [function(targets, scores_of)]


def lowest_blocks(
    targets: Sequence[Target], mapper: Mapper, weights: tf.Tensor
) -> tuple[dict[str, tf.Tensor], tf.Tensor]:
    """Find the lowest blocks of all `targets` that come nearest to holding `weights` weights.

    Returns their number in each target, and the weights in them. Ties go in the targets' order.
    """
    cutoff, left, histograms = _find_cutoff(targets, mapper, weights)

    def some_ties(target: Target, left: tf.Tensor) -> tf.Tensor:
        if target.grid.has_edge_blocks:  # Their order matters, which a histogram does not hold.
            (answer,) = mapper(partial(_first_ties, cutoff, left), [target])
            return answer
        size = target.grid.weights // target.grid.blocks
        return tf.math.ceil(left / size - 0.5) * as_float64([1, size])

    counts, removed = {}, as_float64(0)
    for target in targets:
        below = tied = as_float64([0, 0])  # Blocks, and the weights in them.
        for bins in histograms[target.name]:
            with on_device_of(bins.keys):
                below += bins.blocks_where(bins.keys < cutoff) * as_float64([1, bins.block_size])
                tied += bins.blocks_where(bins.keys == cutoff) * as_float64([1, bins.block_size])
        # The budget ends among the ties of at most one target.
        all_or_none = partial(tf.multiply, tied, as_float64(left > 0))
        ends_here = (left > 0) & (left < tied[1])
        gone = below + tf.cond(ends_here, partial(some_ties, target, left), all_or_none)
        counts[target.name], removed, left = gone[0], removed + gone[1], left - tied[1]
    return counts, removed


def _find_cutoff(
    targets: Sequence[Target], mapper: Mapper, weights: tf.Tensor
) -> tuple[tf.Tensor, tf.Tensor, dict[str, list[_Bins]]]:
    """Find the key of the highest score that goes, 16 bits at a time.

    Also returns how many weights to take from the blocks that have that key, and each target's
    histograms, in which that key has a bin of its own.
    """
    dtype = tf.float64 if any(t.info.dtype == "float64" for t in targets) else tf.float32
    cutoff, left = bits(tf.zeros([], dtype)), weights
    histograms: dict[str, list[_Bins]] = {target.name: [] for target in targets}
    unfinished = list(targets)
    for shift in reversed(range(0, 8 * dtype.size, DIGIT_BITS)):
        for answer in mapper(partial(_count, cutoff, shift), unfinished) if unfinished else ():
            for name, finer in answer.items():
                histograms[name] = [*_without_bin(histograms[name], cutoff), *finer]
        unfinished = [t for t in unfinished if not all(b.is_exact for b in histograms[t.name])]

        by_digit = sum(
            _weights_by_digit(bins, cutoff, shift) for part in histograms.values() for bins in part
        )
        passed = tf.cumsum(by_digit) < tf.minimum(left, tf.reduce_sum(by_digit))
        cutoff += tf.reduce_sum(tf.cast(passed, cutoff.dtype)) * (1 << shift)
        left -= tf.reduce_sum(by_digit * as_float64(passed))
    return cutoff, left, histograms


def _without_bin(histograms: list[_Bins], key: tf.Tensor) -> list[_Bins]:
    return [bins._replace(blocks=bins.blocks * as_float64(bins.keys != key)) for bins in histograms]


def _weights_by_digit(bins: _Bins, cutoff: tf.Tensor, shift: int) -> tf.Tensor:
    """Sum the weights of the bins within the range that starts at `cutoff`, by their next digit."""
    with on_device_of(bins.keys):
        # A key outside that range gets a negative digit, which the sum drops.
        digits = tf.bitwise.right_shift(bins.keys - cutoff, shift)
        digits = tf.where(digits < _DIGITS, digits, -1)
        weights = tf.broadcast_to(bins.blocks * bins.block_size, tf.shape(digits))
        return tf.math.unsorted_segment_sum(weights, digits, _DIGITS)


def _count(
    cutoff: tf.Tensor, shift: int, targets: Sequence[Target], scores_of: ScoreFunction
) -> dict[str, list[_Bins]]:
    """Return each target's histograms of the digit at `shift`, within the range at `cutoff`."""
    histograms = {}
    for target in targets:
        scores = scores_of(target)
        with on_device_of(scores):
            is_counted = is_on_host(scores) and target.grid.blocks >= _FEWEST_COUNTED
            histograms[target.name] = [
                _counted(part, size, cutoff, shift)
                if is_counted
                else _Bins(_keys(part, cutoff), as_float64(1), size, is_exact=True)
                for part, size in _by_block_size(scores, target.grid)
            ]
    return histograms


def _counted(scores: tf.Tensor, block_size: int, cutoff: tf.Tensor, shift: int) -> _Bins:
    is_exact = scores.dtype.size == 2
    if is_exact:
        counts = host.count_digits(on_host(scores), prefix=0, shift=0)
        (digits,) = counts.nonzero()
        keys = _keys(tf.bitcast(digits.astype(np.int16), scores.dtype), cutoff)
    else:
        wide = on_host(tf.cast(scores, _float_type(cutoff)))
        counts = host.count_digits(wide, int(cutoff) >> (shift + DIGIT_BITS), shift)
        (digits,) = counts.nonzero()
        keys = cutoff + tf.constant(digits << shift, cutoff.dtype)
    return _Bins(keys, as_float64(counts[digits]), block_size, is_exact)


def _by_block_size(scores: tf.Tensor, grid: Grid) -> Iterator[tuple[tf.Tensor, int]]:
    """Split the scores into parts whose blocks have one size, and yield each with that size."""
    if not grid.has_edge_blocks:
        yield scores, grid.weights // grid.blocks
        return
    heights, widths = grid.block_sizes()
    matrix = tf.reshape(scores, [len(heights), len(widths)])
    for height in np.unique(heights):
        rows = tf.gather(matrix, np.flatnonzero(heights == height))
        for width in np.unique(widths):
            columns = np.flatnonzero(widths == width)  # Only the last column can be narrower.
            yield rows[:, columns[0] : columns[-1] + 1], int(height * width)


def _first_ties(
    cutoff: tf.Tensor, left: tf.Tensor, targets: Sequence[Target], scores_of: ScoreFunction
) -> tf.Tensor:
    """Remove tied blocks in order, for as long as that brings their weights nearer to `left`.

    Returns the number of those blocks, and of the weights in them.
    """
    (target,) = targets
    heights, widths = target.grid.block_sizes()
    scores = scores_of(target)
    with on_device_of(scores):
        is_tied = _keys(scores, cutoff) == cutoff
        if tf.executing_eagerly():  # Take the few ties alone, which XLA could not compile.
            at = tf.where(is_tied)[:, 0]
            sizes = as_float64(
                tf.gather(heights, at // len(widths)) * tf.gather(widths, at % len(widths))
            )
        else:
            sizes = tf.reshape(as_float64(heights[:, None]) * as_float64(widths), [-1])
            sizes *= as_float64(is_tied)
        gone = as_float64((sizes > 0) & (tf.cumsum(sizes) - sizes / 2 < left))
        return tf.stack([tf.reduce_sum(gone), tf.reduce_sum(gone * sizes)])


def _keys(scores: tf.Tensor, cutoff: tf.Tensor) -> tf.Tensor:
    """The keys of `scores` as a vector, in the type of `cutoff`."""
    return tf.reshape(bits(tf.cast(scores, _float_type(cutoff))), [-1])


def _float_type(key: tf.Tensor) -> tf.DType:
    return tf.float64 if key.dtype == tf.int64 else tf.float32
