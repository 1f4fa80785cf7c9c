"""Prunes a model layer by layer, so that each layer can compensate for the errors before it.

A method supplies one function, which chooses the mask of a single layer. A mask keeps or removes
whole blocks of weights, and a block may be a single weight. A *target* is a tensor to be pruned.
"""

from collections.abc import Callable, Mapping
from contextlib import closing
from dataclasses import dataclass
from typing import Any, NamedTuple

import tensorflow as tf

from pruner.masks import zero_blocks
from pruner.masks.targets import select_by_importance
from pruner.methods.calibration.bias import free_bias, refitted_bias
from pruner.methods.calibration.collection import StatisticsCollector
from pruner.methods.calibration.dtypes import widened
from pruner.methods.calibration.statistics import LayerStatistics, wanda_scores
from pruner.methods.context import CalibrationContext, Context
from pruner.methods.edits import BlockMask, Edits
from pruner.methods.outcome import KernelResult, Outcome
from pruner.models.linear import LinearForm
from pruner.recipes.plan import Plan, Target


class Choice(NamedTuple):
    """What a method has decided for one kernel."""

    method: str
    kept: tf.Tensor
    """True for each block that stays."""
    threshold: float | None
    """The lowest score of a block that stays, if that is known."""
    fitted: tf.Tensor | None = None
    """The new kernel, if its kept weights change. The bias is then refitted too."""
    note: str | None = None


@dataclass(frozen=True)
class Layer:
    """All that a method knows when it prunes one kernel."""

    target: Target
    sparsity: Any
    """The share of its blocks to remove, or None if it has a threshold or a pattern."""
    kernel: tf.Tensor
    statistics: LayerStatistics
    has_free_bias: bool

    @property
    def form(self) -> LinearForm:
        return self.statistics.op.form

    def select(self, importance: tf.Tensor) -> tuple[tf.Tensor, float | None]:
        """Return the kept blocks and the lowest kept score, given each weight's importance."""
        return select_by_importance(self.target, importance, self.sparsity)

    def wanda_scores(self) -> tf.Tensor:
        return wanda_scores(self.kernel, self.form, self.statistics.moments.mean_squares())

    def matrices(self, choice: Choice) -> tf.Tensor:
        """Return the kernel that `choice` leads to, as `[groups, features, outputs]`."""
        kernel = choice.fitted
        if kernel is None:
            kernel = zero_blocks(choice.kept, self.kernel, self.target.grid)
        return self.form.matrices(widened(kernel))


Choose = Callable[[Layer], Choice]


def prune_layerwise(
    context: CalibrationContext[Plan],
    sparsities: Mapping[str, Any],
    choose: Choose,
    weighted: bool = False,
) -> Outcome:
    """Prune each target in running order, with the mask that `choose` returns for it.

    `sparsities` gives the fraction of blocks to remove, by name. A target that cannot be calibrated
    is pruned by magnitude. With `weighted`, a layer's error is weighted by the gradient of the
    model's output.
    """
    edits, kernels, targets = Edits(), {}, context.plan.targets
    with closing(context.model.sequential_pass(targets, context.batches)) as layer_pass:
        collector = StatisticsCollector(context, layer_pass, "Calibrating", weighted=weighted)
        for name, statistics in collector:
            target, sparsity, kernel = targets[name], sparsities.get(name), context.tensor(name)
            if isinstance(statistics, str):
                kept, threshold = select_by_importance(target, kernel, sparsity)
                layer_edits = Edits({name: BlockMask(kept, target.grid)})
                note = f"by magnitude: {statistics}"
                kernels[name] = KernelResult("magnitude", threshold, note=note)
            else:
                has_free_bias = free_bias(context.plan, statistics.op) is not None
                layer = Layer(target, sparsity, kernel, statistics, has_free_bias)
                layer_edits, kernels[name] = _edits_for(context, layer, choose(layer))
            edits = edits.then(layer_edits)
            for changed in layer_edits.changed:
                layer_pass.substitute(changed, edits.updated(changed, context.tensor(changed)))
    return Outcome(context, edits, kernels, tuple(collector.warnings()))


def _edits_for(context: Context[Plan], layer: Layer, choice: Choice) -> tuple[Edits, KernelResult]:
    name, matrices, shift = layer.target.name, layer.matrices(choice), 0.0
    values: dict[str, tf.Tensor] = {}
    if choice.fitted is not None:
        bias, shift = refitted_bias(context, layer.statistics, matrices)
        values = {name: choice.fitted, **bias}
    result = KernelResult(
        choice.method,
        choice.threshold,
        layer.statistics.relative_error(matrices, shift),
        choice.note or ("bias refitted" if len(values) > 1 else None),
    )
    return Edits({name: BlockMask(choice.kept, layer.target.grid)}, values), result
