"""The last steps of a run: compare the pruned model with the dense one, and apply the goal."""

from pruner.evaluation.evaluator import Evaluator
from pruner.methods import magnitude
from pruner.methods.context import Context
from pruner.methods.outcome import Outcome
from pruner.models.protocol import Model
from pruner.recipes.plan import Plan
from pruner.reporting.comparison import Comparison
from pruner.workflows.run_config import RunConfig
from pruner.workflows.verdict import check_goal, drop_warnings, goal_warnings

_NEGLIGIBLE_DROP = 0.01


def compare_with_dense(
    config: RunConfig, outcome: Outcome, model: Model, evaluator: Evaluator
) -> tuple[Outcome, Comparison]:
    """Return the outcome with its warnings, and what it cost. A missed goal is an error."""
    recipe, pruned = config.recipe, outcome.applied_to(model)
    comparison = evaluator.compare(pruned)
    if outcome.edits.changes_shapes:
        smaller = model.parameters / pruned.parameters
        comparison = comparison.with_gain(evaluator.speedup(pruned), smaller)
    if recipe.searches and recipe.goal and recipe.goal.speedup is None:
        comparison = comparison.model_copy(update={"chosen_on_these": True})
    elif comparison.drop > _NEGLIGIBLE_DROP and outcome.edits.values:
        outcome, comparison = _no_worse_than_masking(outcome, comparison, model, evaluator)
    check_goal(recipe.goal, comparison)
    warnings = [
        *evaluator.warnings(comparison),
        *goal_warnings(recipe.goal, comparison),
        *drop_warnings(recipe, comparison, config.calibration is not None),
    ]
    return outcome.noting(warnings), comparison


def _no_worse_than_masking(
    outcome: Outcome, comparison: Comparison, model: Model, evaluator: Evaluator
) -> tuple[Outcome, Comparison]:
    """Fall back to plain magnitude masks if they do better than the refitted weights.

    That can happen where the calibration samples are unlike the test samples.
    """
    plan = outcome.context.plan
    # A threshold applies to Wanda's scores, so magnitude pruning would give another sparsity.
    if not isinstance(plan, Plan) or any(
        target.options.threshold is not None for target in plan.targets.values()
    ):
        return outcome, comparison
    masked = magnitude.prune(Context(plan, outcome.context.read))
    plain = evaluator.compare(masked.applied_to(model))
    if comparison.drop <= plain.drop:
        return outcome, comparison
    warning = (
        f"refitting made the model worse than plain masking ({comparison}), so it is pruned by "
        "magnitude; give more calibration samples, of the kind that the model is used on"
    )
    return masked.noting([warning]), plain.model_copy(update={"chosen_on_these": True})
