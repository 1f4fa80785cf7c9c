"""Scoring and selection for the targets of a plan."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from pruner.masks.arrays import as_tensor
from pruner.masks.blocks import score_blocks
from pruner.masks.ranking import ScoresOf
from pruner.masks.selection import select_blocks, threshold_of
from pruner.recipes.plan import Target


def select_by_size(target: Target, sizes: tf.Tensor, share: Any) -> tuple[tf.Tensor, float | None]:
    """The kept blocks, and the lowest score among them."""
    scores = score_target(target, sizes)
    kept = select_blocks(scores, target.options, share)
    return kept, threshold_of(scores, kept)


def score_target(target: Target, weights: tf.Tensor) -> tf.Tensor:
    return score_blocks(weights, target.grid, target.options.pooling, target.name)


def scores_from(read: Callable[[str], Any]) -> ScoresOf:
    return lambda target: score_target(target, as_tensor(read(target.name)))
