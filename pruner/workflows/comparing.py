"""Compares a pruned model, in the form that is delivered, with the dense one."""

import math

from pruner.data import Samples
from pruner.data.overlap import count_distinct
from pruner.errors import first_few
from pruner.evaluation.evaluator import Evaluator
from pruner.methods import magnitude
from pruner.methods.context import Context
from pruner.methods.outcome import Outcome
from pruner.methods.reach import constant_inputs, unreached_kernels
from pruner.models.protocol import Model
from pruner.recipes.goals import Goal
from pruner.recipes.plan import Plan
from pruner.reporting.comparison import Comparison, counted
from pruner.workflows.outputs import AnyOutput
from pruner.workflows.run_config import RunConfig
from pruner.workflows.verdict import drop_warnings

_NEGLIGIBLE_DROP = 0.01


def compare_with_dense(
    outcome: Outcome, output: AnyOutput, evaluator: Evaluator
) -> tuple[Outcome, Comparison]:
    """Return the outcome to deliver, with what it gained and what it cost."""
    recipe = outcome.context.plan.recipe
    comparison = evaluator.compare(output.runnable(outcome))
    if recipe.searches and recipe.goal and not (recipe.goal.speedup or recipe.goal.max_size):
        comparison = comparison.model_copy(update={"chosen_on_these": True})
    elif comparison.drop > _NEGLIGIBLE_DROP and outcome.edits.values and not recipe.searches:
        outcome, comparison = _no_worse_than_masking(outcome, comparison, output, evaluator)
    return outcome, output.with_gains(comparison, outcome, evaluator)


def comparison_warnings(
    config: RunConfig,
    outcome: Outcome,
    comparison: Comparison,
    model: Model,
    test: Samples,
    evaluator: Evaluator,
) -> list[str]:
    """Return the reasons to doubt a comparison, and a warning if it shows a large drop."""
    warnings = [
        *evaluator.warnings(comparison),
        *_goal_warnings(config.recipe.goal, comparison, test),
        *drop_warnings(config.recipe, comparison, config.calibration is not None),
    ]
    if unreached := unreached_kernels(model, outcome.pruned_kernels(), test.inputs):
        warnings.append(
            f"no sample reaches {first_few(unreached, 1)}, so what pruning cost there was "
            "not measured; give samples that use the whole model, or skip those kernels in a rule"
        )
    return warnings + [
        f"the input {name!r} is the same in every sample, so what pruning cost for its other "
        "values was not measured; give samples in which it varies"
        for name in constant_inputs(model, test.inputs)
    ]


def _no_worse_than_masking(
    outcome: Outcome, comparison: Comparison, output: AnyOutput, evaluator: Evaluator
) -> tuple[Outcome, Comparison]:
    """Fall back to plain magnitude masks if they do clearly better than the refitted weights.

    That can happen where the calibration samples are unlike the test samples.
    """
    plan = outcome.context.plan
    # A threshold applies to Wanda's scores, so magnitude pruning would give another sparsity.
    if not isinstance(plan, Plan) or any(
        target.options.threshold is not None for target in plan.targets.values()
    ):
        return outcome, comparison
    masked = magnitude.prune(Context(plan, outcome.context.read))
    plain = evaluator.compare(output.runnable(masked))
    # On a few samples, masking can win by chance and still be far worse.
    least_drop = comparison.drop_interval[0] if comparison.drop_interval else comparison.drop
    if least_drop <= plain.drop:
        return outcome, comparison
    warning = (
        f"refitting made the model worse than plain masking ({comparison}), so it is pruned by "
        "magnitude; give more calibration samples, of the kind that the model is used on"
    )
    masked = masked.noting([warning, *output.check(masked)])
    return masked, plain.model_copy(update={"chosen_on_these": True})


def _goal_warnings(goal: Goal | None, comparison: Comparison, test: Samples) -> list[str]:
    """Return a warning if a single test sample can move the figure by more than the goal allows."""
    moves_in_steps = comparison.metric in ("accuracy", "agreement", "f1", "ndcg", "spearman")
    if not (goal and goal.max_drop and moves_in_steps):
        return []
    count = min(comparison.samples, count_distinct(test.inputs))
    if count * goal.max_drop >= 1:
        return []
    samples = counted(count, "sample" if count == comparison.samples else "different sample")
    return [
        f"a drop of {100 * goal.max_drop:g}% may not show in only {samples}; "
        f"give at least {math.ceil(1 / goal.max_drop):,} that can be scored as evaluation data"
    ]
