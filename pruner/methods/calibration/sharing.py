"""Shares a recipe's sparsity among layers, by scores that take their inputs into account."""

from contextlib import closing
from typing import Any

import tensorflow as tf

from pruner.masks import allocate, local_mapper
from pruner.masks.targets import allocate_by_magnitude, score_target
from pruner.methods.calibration.numbers import widened
from pruner.methods.calibration.observation import affordable_stages, mean_squares, weighted
from pruner.methods.context import CalibrationContext
from pruner.models.linear import LinearForm
from pruner.recipes.plan import Target


def calibrated_shares(context: CalibrationContext) -> dict[str, Any]:
    """The share of blocks to remove from each target."""
    if context.plan.recipe.allocation != "global":
        return allocate_by_magnitude(context.plan, context.read)

    inputs: dict[str, tuple[LinearForm, tf.Tensor]] = {}
    with closing(context.model.sequential_pass(context.plan.targets, context.batches)) as walk:
        for stage in affordable_stages(walk)[0]:
            if (squares := mean_squares(walk, stage)) is not None:
                inputs |= {site.kernel: (site.form, squares) for site in stage}

    def relative_scores(target: Target) -> tf.Tensor:
        """Layers' outputs differ in scale, so a block counts by its share of its own layer."""
        sizes = widened(context.tensor(target.name))
        if target.name in inputs:
            sizes = weighted(sizes, *inputs[target.name])
        return tf.math.divide_no_nan(score_target(target, sizes), tf.norm(sizes))

    return allocate(context.plan, local_mapper(relative_scores))
