"""The sufficient statistics of a weighted least-squares fit, accumulated batch by batch.

A *row* is one observation: an input vector `x` and its target `y`. The first axis of every tensor
holds independent problems, as in a grouped convolution, and is usually 1. Where `weights` are
multiplied by `x`, they are a kernel of `[groups, features, outputs]`.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, Self

import tensorflow as tf

_ROWS_AT_ONCE = 2048
_SMALLEST_HALVED = 1024
_ROUNDING = 1e-11  # a generous square of float32's precision


@dataclass
class Moments:
    """Weighted means of inputs `x` and targets `y`, and sums of products about those means.

    Taking the means out first keeps float32 accurate when they dwarf the spread.
    """

    rows: int = 0
    count: float = 0
    """The sum of the rows' weights."""
    squared_weights: float = 0
    x: Any = 0.0
    """[groups, 1, features]"""
    y: Any = 0.0
    """[groups, 1, outputs]"""
    xx: Any = 0.0
    """[groups, features, features]"""
    xy: Any = 0.0
    """[groups, features, outputs]"""
    yy: Any = 0.0
    """[groups, 1, outputs]"""

    @property
    def effective_rows(self) -> float:
        """The number of equally weighted rows that would give as much evidence."""
        return self.count**2 / self.squared_weights

    def add(self, x: tf.Tensor, y: tf.Tensor, weights: tf.Tensor) -> None:
        """Add observations, each with a weight.

        `x` is `[groups, rows, features]`, `y` is `[groups, rows, outputs]`, and `weights` is
        `[1, rows, 1]`.
        """
        if not x.shape[1]:
            return
        self.rows += x.shape[1]
        self.count += (total := _total(weights))
        self.squared_weights += _total(tf.square(weights))
        x, self.x = _centred(x, weights, self.x, total / self.count)
        y, self.y = _centred(y, weights, self.y, total / self.count)
        self.xx += _gram(x)
        self.xy += tf.matmul(x, y, transpose_a=True)
        self.yy += tf.reduce_sum(tf.square(y), axis=1, keepdims=True)

    def add_all(self, examples: Iterable[tuple[tf.Tensor, tf.Tensor, tf.Tensor]]) -> None:
        """Accumulate many batches. Small ones are joined, as each `add` passes over `xx`."""
        waiting: list[tuple[tf.Tensor, tf.Tensor, tf.Tensor]] = []

        def add_waiting() -> None:
            self.add(*(tf.concat(rows, axis=1) for rows in zip(*waiting, strict=True)))
            waiting.clear()

        for x, y, weights in examples:
            waiting.append((x, y, weights))
            if sum(rows.shape[1] for rows, _, _ in waiting) >= min(x.shape[2], _ROWS_AT_ONCE):
                add_waiting()
        if waiting:
            add_waiting()

    def columns(self, start: int, stop: int) -> Self:
        """Return the moments for some of the outputs."""
        y, xy, yy = (moment[..., start:stop] for moment in (self.y, self.xy, self.yy))
        return replace(self, y=y, xy=xy, yy=yy)

    def uncentred(self) -> Self:
        """Return the same moments taken about zero, for a fit that has no bias."""
        x, y = self.x * math.sqrt(self.count), self.y * math.sqrt(self.count)
        return replace(
            self,
            x=tf.zeros_like(x),
            y=tf.zeros_like(y),
            xx=self.xx + tf.linalg.matrix_transpose(x) * x,
            xy=self.xy + tf.linalg.matrix_transpose(x) * y,
            yy=self.yy + y * y,
        )

    def blended_with(self, weights: tf.Tensor, share: float) -> Self:
        """Return the moments for the targets `share * y + (1 - share) * x @ weights`."""
        rest = (1 - share) * weights
        xy = share * self.xy + self.xx @ rest
        yy = share**2 * self.yy + tf.reduce_sum(rest * (xy + share * self.xy), 1, keepdims=True)
        return replace(self, y=share * self.y + self.x @ rest, xy=xy, yy=yy)

    def mean_squares(self) -> tf.Tensor:
        """Return each input's mean square, as `[groups, features, 1]`."""
        variances = tf.linalg.diag_part(self.xx)[..., None] / self.count
        return variances + tf.square(tf.linalg.matrix_transpose(self.x))

    def mean_residual(self, weights: tf.Tensor) -> tf.Tensor:
        """Return what a bias must add to `x @ weights` for it to have the mean of `y`."""
        return self.y - self.x @ weights

    def squared_error(self, weights: tf.Tensor, shift: Any) -> float:
        """Return ‖x @ weights + shift − y‖², summed over all rows."""
        offset = self.count * _total(tf.square(self.mean_residual(weights) - shift))
        return self.unexplained_sum(weights) + offset

    def unexplained_sum(self, weights: tf.Tensor, scales: Any = 1.0) -> float:
        """Return the squared error that is left with the best bias, each output times its scale."""
        terms = weights * (self.xx @ weights - 2 * self.xy) * scales**2
        return max(_total(terms) + _total(self.yy * scales**2), 0)

    def unexplained_share(self, weights: tf.Tensor) -> float:
        """Return the share of the variance of `y` that `x @ weights` misses, up to 1."""
        error = self.unexplained_sum(weights)
        return error / max(_total(self.yy), error) if error else 0

    def is_constant(self) -> bool:
        """Whether the inputs differ from their means by no more than rounding."""
        variance = _total(tf.linalg.diag_part(self.xx)) / self.count
        return variance <= _ROUNDING * _total(tf.square(self.x))

    def is_finite(self) -> bool:
        return math.isfinite(_total(self.mean_squares()) + _total(self.yy))


def _gram(x: tf.Tensor) -> tf.Tensor:
    """Return `xᵀx`. It is symmetric, so a large one is made from the blocks of its upper half."""
    if min(x.shape[1:]) < _SMALLEST_HALVED:
        return tf.matmul(x, x, transpose_a=True)
    left, right = tf.split(x, [x.shape[2] // 2, -1], axis=2)
    corner = tf.matmul(left, right, transpose_a=True)
    upper, lower = [_gram(left), corner], [tf.linalg.matrix_transpose(corner), _gram(right)]
    return tf.concat([tf.concat(upper, axis=2), tf.concat(lower, axis=2)], axis=1)


def _centred(
    rows: tf.Tensor, weights: tf.Tensor, mean: Any, share: float
) -> tuple[tf.Tensor, tf.Tensor]:
    """Return the centred rows times the roots of their weights, and the new mean.

    `share` is these rows' share of all the weight so far.
    The rows keep a small offset, with which their products also correct the earlier sums for the
    move of the mean.
    """
    first = rows[:, :1]  # Taken out first, so that equal rows have exactly their own mean.
    rows = rows - first
    offset = tf.matmul(weights / tf.reduce_sum(weights), rows, transpose_a=True)
    move = first + offset - mean
    return (rows - (offset - math.sqrt(1 - share) * move)) * tf.sqrt(weights), mean + share * move


def _total(values: tf.Tensor) -> float:
    return float(tf.reduce_sum(tf.cast(values, tf.float64)))
