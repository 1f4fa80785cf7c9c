"""Shares a budget of weights among tensors, in whole blocks."""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from pruner.masks.ranking import Mapper, lowest_blocks
from pruner.masks.selection import as_float64
from pruner.recipes.plan import Plan, Target


def allocate(
    plan: Plan, mapper: Mapper, ramp: Callable[[float], Any] = lambda final: final
) -> dict[str, Any]:
    """Return the share of blocks to remove from each target that has a sparsity.

    Pass each to `select_blocks` as its `amount`. `ramp` turns a final sparsity into the present
    one, a number or a scalar tensor.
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
        counts, _ = lowest_blocks(budget, mapper, weights)
    else:
        counts = _rounded_with_carry(budget, mapper, shares)
    return shares | {t.name: counts[t.name] / t.grid.blocks for t in budget}


def _rounded_with_carry(
    targets: Sequence[Target], mapper: Mapper, shares: dict[str, Any]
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
            count, removed = lowest_blocks([target], mapper, wanted)
            counts |= count
        else:
            size = grid.weights // grid.blocks
            counts[target.name] = tf.clip_by_value(tf.round(wanted / size), 0, grid.blocks)
            removed = counts[target.name] * size
        carry = wanted - removed
    return counts
