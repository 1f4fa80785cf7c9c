"""Refits a layer's bias, so that its mean output is right once its kernel has changed."""

from typing import Any

import tensorflow as tf

from pruner.methods.calibration.dtypes import narrowed, widened
from pruner.methods.calibration.statistics import LayerStatistics
from pruner.methods.context import Context
from pruner.models.protocol import LinearOp
from pruner.recipes.plan import BasePlan


def free_bias(plan: BasePlan, op: LinearOp) -> str | None:
    """Return the name of the op's bias, if it has one that may be refitted."""
    return op.bias if op.bias and plan.may_refit(op.bias) else None


def refitted_bias(
    context: Context[BasePlan], statistics: LayerStatistics, matrices: tf.Tensor
) -> tuple[dict[str, tf.Tensor], Any]:
    """Return `{name: new bias}` for a new kernel, and the amount that was added to the old bias.

    `matrices` is the new kernel as `[groups, features, outputs]`, and the amount has the shape
    `[groups, 1, outputs]`. If the layer has no bias that may be refitted, the result is `({}, 0)`.
    """
    if (name := free_bias(context.plan, statistics.op)) is None:
        return {}, 0.0
    shift, old = statistics.moments.mean_residual(matrices), context.tensor(name)
    return {name: narrowed(widened(old) + tf.reshape(shift, old.shape), old.dtype)}, shift
