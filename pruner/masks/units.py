"""Scoring and selection for whole units, which are blocks as wide as their layer."""

from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from pruner.masks.arrays import as_tensor, on_device_of
from pruner.masks.blocks import score_blocks
from pruner.masks.selection import as_float64, select_blocks
from pruner.recipes.options import MaskOptions
from pruner.weights.groups import Cut, Group
from pruner.weights.layout import Grid

_LEAST_SCORE = 1e-30
_BY_SPARSITY = MaskOptions(sparsity=0)


def unit_magnitudes(group: Group, read: Callable[[str], Any]) -> tf.Tensor:
    """The size of what produces each unit, times the size of what reads it.

    A product is unchanged if scale moves from one side to the other. Only a dead unit scores zero:
    one whose kernel is zero still passes on its bias.
    """
    scores = tf.ones([group.width], tf.float64)
    for cuts in filter(None, [group.cuts_that("produces"), group.cuts_that("reads")]):
        squares = [unit_squares(cut, group.width, as_tensor(read(cut.tensor))) for cut in cuts]
        # Layers differ in scale, so a unit counts by its share of each.
        scores *= tf.sqrt(sum(tf.math.divide_no_nan(x, tf.reduce_sum(x)) for x in squares))
    return tf.where(units_in_use(group, read), scores + _LEAST_SCORE, 0)


def units_in_use(group: Group, read: Callable[[str], Any]) -> tf.Tensor:
    """True for each unit that some layer reads."""
    total = tf.zeros([group.width], tf.float64)
    for cut in group.cuts_that("reads"):
        total += unit_squares(cut, group.width, as_tensor(read(cut.tensor)))
    return total > 0


def unit_squares(cut: Cut, width: int, weights: tf.Tensor) -> tf.Tensor:
    """For each unit, a figure in proportion to the sum of squares of its slices."""
    shape = tuple(weights.shape)
    layout = "".join("i" if axis == cut.axis else "o" for axis in range(len(shape)))
    sizes = score_blocks(weights, Grid.over(shape, layout, (1, -1)), "l2", cut.tensor)
    with on_device_of(sizes):
        squares = tf.square(as_float64(sizes[0, :, 0]))
        return tf.math.unsorted_segment_sum(squares, cut.owners, width)


def select_units(scores: tf.Tensor, width: Any) -> tf.Tensor:
    """True for the `width` highest of `scores`. `width` is a number or a scalar tensor."""
    share = 1 - as_float64(width) / scores.shape[0]
    return select_blocks(scores[None, :, None], _BY_SPARSITY, share)[0, :, 0]


def zero_indices(weights: tf.Tensor, indices: dict[int, Any]) -> tf.Tensor:
    """Return `weights` with zeros at the given indices of each axis."""
    for axis, removed in indices.items():
        gone = np.isin(np.arange(weights.shape[axis]), removed)
        gone = gone.reshape([-1] + [1] * (len(weights.shape) - axis - 1))
        weights = tf.where(gone, tf.zeros([], weights.dtype), weights)
    return weights
