"""A one-shot run, as its steps: split the data, prune, recover, check, compare and gate."""

from contextlib import ExitStack, closing
from dataclasses import replace
from typing import NamedTuple

from pruner.data import thinned
from pruner.data.runnable import Inputs
from pruner.data.splits import Splits, load_splits
from pruner.evaluation.evaluator import Evaluator
from pruner.masks.targets import score_target
from pruner.methods.context import CalibrationContext, Context
from pruner.methods.cut_check import check_cut
from pruner.methods.outcome import Outcome
from pruner.methods.recovery import recover
from pruner.methods.search import search
from pruner.models.precision import full_precision
from pruner.models.protocol import Model, as_trainable
from pruner.recipes.plan import Plan
from pruner.recipes.shrinking import ShrinkPlan
from pruner.reporting.progress import Progress
from pruner.reporting.report import Report
from pruner.workflows.comparing import compare_with_dense
from pruner.workflows.run_config import RunConfig

_ENOUGH_SAMPLES, _ENOUGH_WINDOWS = 1024, 64


class Result(NamedTuple):
    outcome: Outcome
    report: Report


def run(
    config: RunConfig, context: Context[Plan | ShrinkPlan], model: Model | None, progress: Progress
) -> Result:
    """Decide what becomes of each weight, and change none. `model` is given if it is needed."""
    if model is None or not config.has_samples:
        outcome = _checked(config.method_function()(context), model, inputs=None)
        return Result(outcome, outcome.noting(remarks=[config.unmeasured_remark]).report())

    _check_before_running(context, model)
    with full_precision(), ExitStack() as stack:
        splits = _split_data(config, model, stack, progress)
        # First, so that test samples which do not fit the model are refused before the slow part.
        evaluator = _run_dense_model(config, model, splits, stack, progress)
        outcome = _prune(config, context, model, splits, evaluator, progress)
        progress.begin("Comparing")
        outcome = _checked(outcome, model, (splits.train or splits.test).inputs[0])
        outcome = outcome.noting(remarks=splits.remarks, warnings=splits.warnings)
        if evaluator is None:
            return Result(outcome, outcome.report())
        outcome, comparison = compare_with_dense(config, outcome, model, evaluator)
    return Result(outcome, outcome.report(comparison))


def _check_before_running(context: Context[Plan | ShrinkPlan], model: Model) -> None:
    if context.plan.recipe.recover:
        as_trainable(model)
    for name, target in context.plan.targets.items() if isinstance(context.plan, Plan) else ():
        score_target(target, context.tensor(name))  # This names a weight that holds NaN.


def _split_data(config: RunConfig, model: Model, stack: ExitStack, progress: Progress) -> Splits:
    progress.begin("Reading samples")
    return load_splits(
        config.calibration,
        config.evaluation,
        model,
        stack,
        needs_validation=bool(config.recipe.recover or config.recipe.searches),
        needs_test=config.recipe.goal is not None,
    )


def _run_dense_model(
    config: RunConfig, model: Model, splits: Splits, stack: ExitStack, progress: Progress
) -> Evaluator | None:
    if not splits.test.count:
        return None
    progress.begin("Running the dense model")
    metric = config.recipe.evaluation.metric if config.recipe.evaluation else None
    evaluator = stack.enter_context(closing(Evaluator(model, splits.test, metric)))
    evaluator.check_evidence(config.recipe.goal, splits.train)
    return evaluator


def _prune(
    config: RunConfig,
    context: Context[Plan | ShrinkPlan],
    model: Model,
    splits: Splits,
    evaluator: Evaluator | None,
    progress: Progress,
) -> Outcome:
    prune, recipe = config.method_function(), config.recipe
    if splits.train is None:
        return prune(context)
    full = CalibrationContext(context.plan, context.read, model, splits.train.inputs, progress)
    if splits.validation is None:
        return prune(full)
    # Recovery gains from any number of samples, but statistics and validation soon have enough.
    enough = _ENOUGH_WINDOWS if model.task == "language" else _ENOUGH_SAMPLES
    with (
        closing(thinned(splits.train, enough)) as train,
        closing(thinned(splits.validation, enough // 4)) as validation,
    ):
        first = replace(full, batches=train.inputs) if recipe.recover else full
        if evaluator and recipe.searches:
            outcome = search(first, prune, evaluator, validation)
        else:
            outcome = prune(first)
        if recipe.recover:
            return recover(full, outcome, recipe.recover, validation.inputs)
        return outcome


def _checked(outcome: Outcome, model: Model | None, inputs: Inputs) -> Outcome:
    if model and outcome.edits.changes_shapes:
        check_cut(outcome, model, outcome.applied_to(model), inputs)
    return outcome
