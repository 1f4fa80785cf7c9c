"""The sparsities that `sparsity: auto` can choose, with what each saves and what it costs.

A target is a kernel that the recipe prunes. It is open if no rule fixes its sparsity. A saving is
a count of weights or multiplications, and a cost is the estimated squared error in the model's
output. A step of the search gives each open target a sparsity of its own.
"""

from collections.abc import Callable, Mapping
from contextlib import closing
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from pruner.masks import zero_blocks
from pruner.masks.targets import score_target, select_by_importance
from pruner.methods import magnitude
from pruner.methods.calibration.collection import StatisticsCollector
from pruner.methods.calibration.dtypes import widened
from pruner.methods.calibration.solver import LeastSquares
from pruner.methods.calibration.statistics import LayerStatistics
from pruner.methods.context import CalibrationContext, Context
from pruner.methods.multiplications import multiplications_per_weight
from pruner.methods.outcome import Outcome
from pruner.methods.reach import constant_kernels
from pruner.methods.search.greedy_path import CostCurve, GreedyPath
from pruner.methods.search.scales import LayerEstimate, Weights, cost_scales
from pruner.methods.search.space import NO_EFFECT, NOT_WORTH_IT
from pruner.methods.validation import ValidationSet
from pruner.recipes.plan import Plan, Target

_SPARSITIES = np.round(np.arange(0, 0.96, 0.025), 3)


class SparsitySpace:
    """The `SearchSpace` of a plan's open targets. `prune` calibrates a plan of fixed amounts."""

    def __init__(
        self,
        context: CalibrationContext[Plan],
        prune: Callable[[CalibrationContext[Plan]], Outcome],
        validation: ValidationSet,
    ) -> None:
        self._context, self._prune, self._validation = context, prune, validation
        self._open = {target.name: target for target in context.plan.budget}

    @cached_property
    def path(self) -> GreedyPath:
        context, goal, uses = self._context, self._context.plan.recipe.goal, {}
        if goal and goal.speedup:
            uses = multiplications_per_weight(context.model, self._open, context.batches)
        return GreedyPath(
            [
                CostCurve(_SPARSITIES * self._open[name].info.size * uses.get(name, 1), costs)
                for name, costs in self._costs.items()
            ]
        )

    def uncalibrated(self, step: int | None) -> Outcome:
        """Prune by magnitude to the sparsities of a step, or for None to the highest ones."""
        sparsest = dict.fromkeys(self._open, _SPARSITIES[-1])
        plan = self._plan_with(sparsest if step is None else self._sparsities(step))
        return magnitude.prune(Context(plan, self._context.read))

    def calibrated(self, step: int) -> Outcome:
        return self._prune(replace(self._context, plan=self._plan_with(self._sparsities(step))))

    def rules(self, step: int) -> list[dict[str, Any]]:
        """Return a recipe's `rules` that give the sparsities of a step without a search."""
        plan, rules = self._plan_with(self._sparsities(step)), []
        for name, target in plan.targets.items():
            rule = plan.recipe.rule_for(name)
            options = rule.model_dump(mode="json", exclude_defaults=True) if rule else {}
            rules.append({**options, "match": name, **target.options.amount})
        skips = [rule for rule in plan.recipe.rules if rule.skip]
        return [*rules, *(rule.model_dump(mode="json", exclude_defaults=True) for rule in skips)]

    @cached_property
    def _costs(self) -> dict[str, NDArray[np.float64]]:
        """Each target's cost at each of `_SPARSITIES`, unless it has no effect on the samples."""
        context, curves, estimates = self._context, {}, {}
        with closing(context.model.sequential_pass(self._open, context.batches)) as layer_pass:
            collector = StatisticsCollector(context, layer_pass, "Scoring blocks", weighted=True)
            for name, statistics in collector:
                curves[name], estimates[name] = _estimate(context, self._open[name], statistics)
        scales = cost_scales(estimates, context, self._validation)
        scales |= dict.fromkeys(constant_kernels(context.model, self._open, context.batches), 0)
        return {name: curves[name] * scales[name] for name in self._open if scales[name]}

    def _sparsities(self, step: int) -> dict[str, float]:
        return dict(zip(self._costs, _SPARSITIES[self.path.amounts(step)], strict=True))

    def _plan_with(self, sparsities: Mapping[str, float]) -> Plan:
        """Fix each open target's sparsity. One that would lose no block is listed as skipped."""
        plan = self._context.plan
        targets, skipped = dict(plan.targets), dict(plan.skipped)
        for name, target in self._open.items():
            sparsity = float(sparsities.get(name, 0))
            options = target.options.model_copy(update={"sparsity": sparsity})
            targets[name] = replace(target, options=options, in_budget=False)
            if not round(sparsity * target.grid.blocks):
                del targets[name]
                skipped[name] = NOT_WORTH_IT if name in sparsities else NO_EFFECT
        # A follower is a stored average or copy of a weight, and takes that weight's mask.
        followers = {name: leader for name, leader in plan.followers.items() if leader in targets}
        skipped |= {
            name: f"follows {leader}"
            for name, leader in plan.followers.items()
            if leader not in targets
        }
        return replace(plan, targets=targets, skipped=skipped, followers=followers)


def _estimate(
    context: Context[Plan], target: Target, statistics: LayerStatistics | str
) -> tuple[NDArray[np.float64], LayerEstimate]:
    """Return a target's cost at each sparsity. Without statistics, a weight costs its square."""
    kernel = importance = widened(context.tensor(target.name))
    if isinstance(statistics, LayerStatistics):
        form = statistics.op.form
        importance = form.kernel(_root_costs(statistics, form.matrices(kernel)), kernel)
    kept, _ = select_by_importance(target, importance, 0.5)
    halved = partial(_masked, context, target, kept)
    trials = (widened(halved()[target.name]), tf.zeros_like(kernel))
    if isinstance(statistics, LayerStatistics):
        costs = [statistics.cost_of(statistics.op.form.matrices(trial)) for trial in trials]
        estimate = LayerEstimate(statistics.is_weighted, halved, *costs)
    else:
        costs = [float(tf.reduce_sum(tf.square(kernel - trial))) for trial in trials]
        estimate = LayerEstimate(False, halved, *costs)
    return _cost_curve(target, importance), estimate


def _root_costs(statistics: LayerStatistics, matrices: tf.Tensor) -> tf.Tensor:
    """Return the square root of what removing each weight costs.

    That cost lies between its value if nothing is refitted, and its value if every other weight
    stays to make up for it. This takes the geometric mean of the two. `matrices` is the kernel as
    `[groups, features, outputs]`, and each output counts by its effect on the model's output.
    """
    problem = LeastSquares.damped(statistics.moments, matrices)
    # The inverse's diagonal is large for an input that the other inputs can stand in for.
    redundancy = tf.linalg.diag_part(problem.inverse())[..., None]
    scale = problem.scale * redundancy**-0.25 * statistics.moments.count**0.5
    return matrices * scale * statistics.metric.scales


def _cost_curve(target: Target, importance: tf.Tensor) -> NDArray[np.float64]:
    """Add up the costs of the cheapest blocks, and divide by the share of blocks that stays.

    The weights that stay make up for the others, and can do so less as they get fewer.
    """
    scores = np.sort(tf.cast(score_target(target, importance), tf.float64).numpy(), axis=None)
    totals = np.cumsum([0, *scores**2]) * target.info.size / scores.size
    lost = np.interp(_SPARSITIES * scores.size, np.arange(scores.size + 1), totals)
    return np.asarray(lost / (1 - _SPARSITIES))


def _masked(context: Context[Plan], target: Target, kept: tf.Tensor) -> Weights:
    return {target.name: zero_blocks(kept, context.tensor(target.name), target.grid)}
