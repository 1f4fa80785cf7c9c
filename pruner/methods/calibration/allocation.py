"""Divides a recipe's sparsity among the layers, by scores that take their inputs into account."""

from contextlib import closing
from typing import Any

import tensorflow as tf

from pruner.masks import allocate, local_mapper
from pruner.masks.targets import allocate_by_magnitude, score_target
from pruner.methods.calibration.collection import affordable_ops
from pruner.methods.calibration.dtypes import widened
from pruner.methods.calibration.statistics import mean_squares, wanda_scores
from pruner.methods.context import CalibrationContext
from pruner.models.linear import LinearForm
from pruner.recipes.plan import Plan, Target


def allocate_by_wanda_scores(context: CalibrationContext[Plan]) -> dict[str, Any]:
    """Return, by name, the fraction of blocks to remove from each tensor that has a sparsity.

    A Wanda score is a weight times the root mean square of its input. Only `global` allocation
    depends on the scores.
    """
    plan = context.plan
    if plan.recipe.allocation != "global":
        return allocate_by_magnitude(plan, context.read)

    inputs: dict[str, tuple[LinearForm, tf.Tensor]] = {}
    with closing(context.model.sequential_pass(plan.targets, context.batches)) as layer_pass:
        for ops in affordable_ops(layer_pass)[0]:
            if (squares := mean_squares(layer_pass, ops)) is not None:
                inputs |= {op.kernel: (op.form, squares) for op in ops}

    def relative_scores(target: Target) -> tf.Tensor:
        # The layers' outputs differ in scale, so a block counts by its share of its own layer.
        importance = widened(context.tensor(target.name))
        if target.name in inputs:
            importance = wanda_scores(importance, *inputs[target.name])
        return tf.math.divide_no_nan(score_target(target, importance), tf.norm(importance))

    return allocate(plan, local_mapper(relative_scores))
