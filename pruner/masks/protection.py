"""Finds the blocks that a normalised weight must keep.

Its layer divides each slice by that slice's norm, so a slice of zeros would give 0/0.
"""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pruner.weights.layout import Grid, axes_in_order

# Beside its slice's largest, a smaller weight is no help: its square may round to zero.
_NEGLIGIBLE = 2.0**-10


def protected_blocks(
    weights: NDArray[Any], norm_axes: tuple[int, ...], grid: Grid, scores: NDArray[Any]
) -> NDArray[np.bool_]:
    """Flag, for each slice along `norm_axes`, the best block in which it has some weight."""

    def by_slice(values: NDArray[Any]) -> NDArray[Any]:
        moved = np.moveaxis(values, norm_axes, range(-len(norm_axes), 0))
        return moved.reshape(-1, math.prod(weights.shape[axis] for axis in norm_axes))

    sizes, blocks = by_slice(np.abs(weights)), by_slice(_blocks(weights, grid))
    helps = sizes > _NEGLIGIBLE * sizes.max(axis=1, keepdims=True)
    best = np.where(helps, scores.astype(np.float64).ravel()[blocks], -1).argmax(axis=1)
    flags = np.zeros(grid.shape, np.bool_)
    flags.flat[blocks[np.arange(len(blocks)), best][helps.any(axis=1)]] = True
    return flags


def _blocks(weights: NDArray[Any], grid: Grid) -> NDArray[np.intp]:
    """The number of each weight's block."""
    places = (np.arange(size) // dim for size, dim in zip(grid.view, grid.block, strict=True))
    view = np.arange(grid.blocks).reshape(grid.shape)[np.ix_(*places)]
    axes = axes_in_order(grid.layout)
    return view.reshape([weights.shape[axis] for axis in axes]).transpose(np.argsort(axes))
