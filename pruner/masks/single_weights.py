"""The short way to an unstructured mask, whose blocks are single weights.

The score of such a block is the weight's own magnitude. So on the host, selection can read the
weights as they are stored, and no scores are written, transposed or expanded.
"""

from typing import Any

import tensorflow as tf

from pruner.masks import host
from pruner.masks.arrays import as_tensor, is_on_host, on_host
from pruner.masks.blocks import check_finite
from pruner.recipes.options import MaskOptions
from pruner.weights.layout import Grid, axes_in_order


def select_single_weights(
    weights: tf.Tensor, grid: Grid, options: MaskOptions, name: str, sparsity: Any = None
) -> host.Selection | None:
    """Select as `score_blocks` and `select_blocks` would, or return None if they are needed.

    The result's `kept` has the shape of `weights`. `sparsity` takes the place of the options' own.
    """
    by_sparsity = options.sparsity is not None and not options.balanced
    if not (by_sparsity and grid.blocks == grid.weights and is_on_host(weights)):
        return None
    sparsity = options.sparsity if sparsity is None else sparsity
    selection = host.remove_lowest(on_host(weights), float(sparsity), axes_in_order(grid.layout))
    check_finite(selection.highest, name)
    return selection


def unordered_scores(weights: tf.Tensor, name: str) -> tf.Tensor:
    """Return the scores of single weights on the host, as a vector in storage order."""
    scores = host.magnitudes(on_host(weights))
    check_finite(host.highest(scores), name)
    return as_tensor(scores)
