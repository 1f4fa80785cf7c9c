"""The mask of one bare weight."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from pruner.errors import PrunerError
from pruner.masks.arrays import as_tensor, on_device_of
from pruner.masks.blocks import expand_blocks, score_blocks
from pruner.masks.selection import select_blocks
from pruner.masks.single_weights import select_single_weights
from pruner.recipes.options import MaskOptions
from pruner.weights.layout import Grid
from pruner.weights.tensors import FLOAT_TYPES


class Masked(NamedTuple):
    """A mask with the steps that led to it."""

    grid: Grid
    scores: tf.Tensor
    kept: tf.Tensor
    mask: tf.Tensor


def compute_mask(
    weights: Any,
    *,
    sparsity: float | str | None = None,
    threshold: float | None = None,
    pattern: str | None = None,
    block: Sequence[int] | str = (1, 1),
    pooling: str = "mean",
    balanced: bool = False,
    layout: str | None = None,
) -> tf.Tensor:
    """Return a bool tensor in the shape of `weights`, True where a weight is kept.

    >>> compute_mask([[1, 1, 1, 100, 1, 1]], sparsity=0.5, block=(1, 4)).numpy().astype(int)
    array([[1, 1, 1, 1, 0, 0]])

    Args:
        weights: An array, tensor or variable with at least two axes.
        sparsity: Remove exactly `round(sparsity * blocks)` blocks, lowest scores first.
        threshold: Or keep the blocks that score at or above this.
        pattern: Or, with "2:4", keep 2 of every 4 consecutive blocks along the inputs.
        block: `(inputs, outputs)`, whatever the storage order; -1 spans the axis.
        pooling: A block's score: the "mean", "max" or "l2" (root mean square) of its magnitudes.
        balanced: Meet the sparsity within each column of output blocks.
        layout: A letter per axis, such as "oiss". The default is Keras's: "io", "sio", ...
    """
    given = {
        "sparsity": sparsity,
        "threshold": threshold,
        "pattern": pattern,
        "block": block,
        "pooling": pooling,
        "balanced": balanced,
        "layout": layout,
    }
    options = MaskOptions.checked(given, context="compute_mask")
    weights, grid = _checked_weights(weights, options)
    if selection := select_single_weights(weights, grid, options, name="weights"):
        return as_tensor(selection.kept)
    return mask_weights(weights, options).mask


def mask_weights(weights: Any, options: MaskOptions) -> Masked:
    """Compute a mask, and return the scores and the kept blocks with it."""
    weights, grid = _checked_weights(weights, options)
    scores = score_blocks(weights, grid, options.pooling, name="weights")
    kept = select_blocks(scores, options)
    return Masked(grid, scores, kept, expand_blocks(kept, weights, grid))


def _checked_weights(values: Any, options: MaskOptions) -> tuple[tf.Tensor, Grid]:
    weights = as_tensor(values)
    if weights.dtype.is_integer:
        with on_device_of(weights):
            weights = tf.cast(weights, tf.float64)
    if weights.dtype.name not in FLOAT_TYPES:
        raise PrunerError(f"weights must be real numbers, got {weights.dtype.name}")
    if not weights.shape.is_fully_defined():
        raise PrunerError(f"the shape of weights must be known, got {weights.shape}")
    return weights, Grid.over(tuple(weights.shape), options.layout, options.block)
