"""From a plan to its outcome: the method, any search and recovery, and then the comparison."""

import pkgutil
from collections.abc import Callable
from contextlib import ExitStack, closing, nullcontext
from dataclasses import replace
from typing import NamedTuple

from pruner.data import thinned
from pruner.data.splits import Splits, load_splits
from pruner.errors import RecipeError
from pruner.evaluation.evaluator import Evaluator
from pruner.masks.arrays import as_tensor
from pruner.masks.targets import score_target
from pruner.methods.context import CalibrationContext, Context, Read
from pruner.methods.cut_check import checked_cut
from pruner.methods.magnitude import MagnitudePruning
from pruner.methods.outcome import Outcome
from pruner.methods.recovery import recover
from pruner.methods.search import search
from pruner.models.precision import full_precision
from pruner.models.protocol import Model, Shrinkable, Trainable
from pruner.recipes.plan import Plan
from pruner.reporting.comparison import Comparison
from pruner.reporting.progress import Progress, ProgressCallback, progress_bar
from pruner.workflows.run_config import RunConfig
from pruner.workflows.verdict import check_goal, drop_warnings, goal_warnings

Prune = Callable[[Context], Outcome]

_NEGLIGIBLE_DROP = 0.01
_ENOUGH_SAMPLES, _ENOUGH_WINDOWS = 1024, 64


class Result(NamedTuple):
    outcome: Outcome
    small: Shrinkable | None
    """The narrower model, if units were cut."""


def run(
    config: RunConfig,
    plan: Plan,
    read: Read,
    model: Model | None,
    progress: ProgressCallback | None = None,
) -> Result:
    """Decide what becomes of each weight, and change none. `model` is there if it is needed."""
    prune: Prune = pkgutil.resolve_name(config.function())
    if model is None or not config.has_samples:
        outcome = prune(Context(plan, read))
        remedy = config.remedy.format(key="evaluation")
        outcome.remarks.append(f"Quality was not measured; to measure it, {remedy}")
        return Result(
            outcome, checked_cut(outcome, model) if model and outcome.kept_units else None
        )
    if plan.recipe.recover and not isinstance(model, Trainable):
        raise RecipeError(
            "recover trains the model, so it needs a Keras or Hugging Face one; leave it out"
        )
    for name, target in plan.targets.items():
        score_target(target, as_tensor(read(name)))  # Names a weight with NaN, before it is run.
    bar = nullcontext(progress) if progress else progress_bar("Reading samples")
    with bar as callback, full_precision(), ExitStack() as stack:
        advance = Progress(callback)
        advance.begin("Reading samples")
        parts = load_splits(
            config.calibration,
            config.evaluation,
            model,
            stack,
            needs_validation=bool(plan.recipe.recover or plan.recipe.searches),
            needs_test=plan.recipe.goal is not None,
        )
        context = Context(plan, read)
        if parts.train:
            context = CalibrationContext(plan, read, model, parts.train.inputs, advance)
        evaluator = None
        if parts.test.count:  # First, so that samples which do not fit are refused early.
            advance.begin("Running the dense model")
            metric = plan.recipe.evaluation.metric if plan.recipe.evaluation else None
            evaluator = stack.enter_context(closing(Evaluator(model, parts.test, metric)))

        outcome = _decide(context, prune, parts, evaluator)
        if config.evaluates_on_calibration:
            outcome.warnings.append(
                "the evaluation data is the calibration data, so the comparison is too hopeful; "
                "leave `evaluation` out, and a part is held out instead"
            )
        advance.begin("Comparing")
        example = (parts.train or parts.test).inputs[0]
        small = checked_cut(outcome, model, example) if outcome.kept_units else None
        if evaluator is None:
            outcome.remarks.append("Quality was not measured: one sample leaves none to hold out")
            return Result(outcome, small)
        return Result(_judged(outcome, context, model, small, evaluator), small)


def _decide(context: Context, prune: Prune, parts: Splits, evaluator: Evaluator | None) -> Outcome:
    if not (isinstance(context, CalibrationContext) and parts.train and parts.validation):
        return prune(context).settled()
    recipe = context.plan.recipe
    # Recovery gains from any number of samples, but statistics and checks soon have enough.
    enough = _ENOUGH_WINDOWS if context.model.task == "language" else _ENOUGH_SAMPLES
    with (
        closing(thinned(parts.train, enough)) as fitted,
        closing(thinned(parts.validation, enough // 4)) as unfitted,
    ):
        first = replace(context, batches=fitted.inputs) if recipe.recover else context
        outcome = (
            search(first, prune, evaluator, unfitted)
            if evaluator and recipe.searches
            else prune(first)
        )
        if recipe.recover:
            recover(context, outcome, unfitted.inputs)
    return outcome


def _judged(
    outcome: Outcome, context: Context, model: Model, small: Model | None, evaluator: Evaluator
) -> Outcome:
    recipe = context.plan.recipe
    comparison = evaluator.compare(small or outcome.applied_to(model))
    if small:
        smaller = model.parameters / small.parameters
        comparison = comparison.with_gain(evaluator.speedup(small), smaller)
    if recipe.searches and recipe.goal and recipe.goal.speedup is None:
        comparison = _with(comparison, chosen_on_these=True)
    elif comparison.drop > _NEGLIGIBLE_DROP and outcome.refitted and not small:
        outcome, comparison = _no_worse_than_masking(outcome, comparison, model, evaluator)
    check_goal(recipe.goal, comparison)
    outcome.warnings += evaluator.warnings(comparison)
    outcome.warnings += evaluator.side_warnings(lambda: small or outcome.applied_to(model))
    outcome.warnings += goal_warnings(recipe.goal, comparison)
    outcome.warnings += drop_warnings(recipe, comparison, isinstance(context, CalibrationContext))
    outcome.findings["comparison"] = comparison
    return outcome


def _no_worse_than_masking(
    outcome: Outcome, comparison: Comparison, model: Model, evaluator: Evaluator
) -> tuple[Outcome, Comparison]:
    """Each layer's refit was better on its own samples, which these may be unlike."""
    if any(target.options.threshold is not None for target in outcome.plan.targets.values()):
        return outcome, comparison  # A threshold is for Wanda's scores, so sparsity would differ.
    masked = MagnitudePruning(outcome.plan, outcome.read).settled()
    plain = evaluator.compare(masked.applied_to(model))
    if comparison.drop <= plain.drop:
        return outcome, comparison
    masked.warnings.append(
        f"refitting made the model worse than plain masking ({comparison}), so it is pruned by "
        "magnitude; give more calibration samples, of the kind that the model is used on"
    )
    return masked, _with(plain, chosen_on_these=True)


def _with(comparison: Comparison, **fields: object) -> Comparison:
    return comparison.model_copy(update=fields)
