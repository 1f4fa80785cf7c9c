"""Scoring and selection for the targets of a plan."""

from collections import Counter
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from pruner.masks.allocation import allocate
from pruner.masks.arrays import as_tensor, is_on_host, on_host
from pruner.masks.blocks import score_blocks, zero_blocks
from pruner.masks.host import zero_removed
from pruner.masks.protection import protected_blocks
from pruner.masks.ranking import ScoreFunction, local_mapper
from pruner.masks.selection import select_blocks, threshold_of
from pruner.masks.single_weights import select_single_weights, unordered_scores
from pruner.ops.dispatch import expecting
from pruner.recipes.plan import Plan, Target
from pruner.weights.layout import axes_in_order


def select_by_importance(
    target: Target, sizes: tf.Tensor, share: Any
) -> tuple[tf.Tensor, float | None]:
    """The kept blocks, and the lowest score among them."""
    scores = _pooled(target, sizes)
    kept = select_blocks(_with_protection(target, sizes, scores), target.options, share)
    if (axes := target.info.norm_axes) is not None:
        # The amount may leave no room for them. A slice that has a kept block needs no other.
        kept_first = np.where(on_host(kept), np.inf, on_host(scores).astype(np.float64))
        kept |= protected_blocks(on_host(sizes), axes, target.grid, kept_first)
    return kept, threshold_of(scores, kept)


def prune_by_magnitude(
    target: Target, weights: tf.Tensor, share: Any, follower: tf.Tensor | None = None
) -> tuple[NDArray[Any], NDArray[np.bool_], float | None]:
    """Return the pruned values, the kept blocks and the lowest kept score, all on the host.

    With `follower`, a tensor of the same shape, the values are that tensor's under the same mask.
    """
    grid, values = target.grid, weights if follower is None else follower
    if target.info.norm_axes is None and (
        selection := select_single_weights(weights, grid, target.options, target.name, share)
    ):
        kept = selection.kept.transpose(axes_in_order(grid.layout)).reshape(grid.shape)
        lowest = selection.lowest_kept if selection.lowest_kept < np.inf else None
        return zero_removed(on_host(values), selection.kept), kept, lowest
    blocks, lowest = select_by_importance(target, weights, share)
    return on_host(zero_blocks(blocks, values, grid)), on_host(blocks), lowest


def score_target(target: Target, weights: tf.Tensor) -> tf.Tensor:
    """The scores by which a target's blocks compete, with each other and with other targets'."""
    return _with_protection(target, weights, _pooled(target, weights))


def scores_from(read: Callable[[str], Any]) -> ScoreFunction:
    """Return the function that scores a target for allocation, given how to read its weights."""
    return lambda target: _allocation_scores(target, as_tensor(read(target.name)))


def allocate_by_magnitude(plan: Plan, read: Callable[[str], Any]) -> dict[str, Any]:
    """Allocate in this process. Scores are kept if that takes less memory than pruning will."""
    totals = weights_by_shape(plan)

    def scores_of(name: str) -> tf.Tensor:
        target = plan.targets[name]
        with expecting(totals[target.info.shape]):
            return _allocation_scores(target, as_tensor(read(name)))

    blocks = sum(target.grid.blocks for target in plan.budget)
    fits = any(blocks <= info.size for info in plan.tensors)
    scores = cache(scores_of) if fits else scores_of
    return allocate(plan, local_mapper(lambda target: scores(target.name)))


def weights_by_shape(plan: Plan) -> Counter[tuple[int, ...]]:
    totals: Counter[tuple[int, ...]] = Counter()
    for target in plan.targets.values():
        totals[target.info.shape] += target.info.size
    return totals


def _allocation_scores(target: Target, weights: tf.Tensor) -> tf.Tensor:
    """As `score_target`, but single weights stay in storage order, which spares a transpose."""
    single_weights = target.grid.blocks == target.grid.weights
    if single_weights and target.info.norm_axes is None and is_on_host(weights):
        return unordered_scores(weights, target.name)
    return score_target(target, weights)


def _pooled(target: Target, weights: tf.Tensor) -> tf.Tensor:
    return score_blocks(weights, target.grid, target.options.pooling, target.name)


def _with_protection(target: Target, weights: tf.Tensor, scores: tf.Tensor) -> tf.Tensor:
    """Give the highest score to the blocks that a normalised weight must keep."""
    if target.info.norm_axes is None or target.options.pattern:
        return scores
    needed = protected_blocks(on_host(weights), target.info.norm_axes, target.grid, on_host(scores))
    return tf.where(needed, tf.constant(scores.dtype.max, scores.dtype), scores)
