"""A one-shot run as its steps: split the data, prune, recover, check, export, compare and gate."""

from contextlib import ExitStack, closing

from pruner.data.runnable import Inputs
from pruner.data.splits import Splits, load_splits
from pruner.evaluation.evaluator import Evaluator
from pruner.masks.targets import score_target
from pruner.methods.context import Context
from pruner.methods.cut_check import check_cut
from pruner.methods.outcome import Outcome
from pruner.models.precision import full_precision
from pruner.models.protocol import Model, as_trainable
from pruner.recipes.plan import Plan
from pruner.recipes.shrinking import ShrinkPlan
from pruner.reporting.progress import Progress
from pruner.reporting.report import Report
from pruner.workflows.comparing import compare_with_dense, comparison_warnings
from pruner.workflows.outputs import AnyOutput, ExportedOutput
from pruner.workflows.pruning import Pruning
from pruner.workflows.run_config import RunConfig
from pruner.workflows.verdict import check_goal, check_size


def run(
    config: RunConfig,
    context: Context[Plan | ShrinkPlan],
    model: Model,
    output: AnyOutput,
    progress: Progress,
) -> tuple[Outcome, Report]:
    """Decide what becomes of each weight, and change none. A missed goal is an error."""
    goal = config.recipe.goal
    if not config.has_samples:
        outcome = _checked(config.method_function()(context), model, output, inputs=None)
        return _unmeasured(outcome.noting(remarks=[config.unmeasured_remark]), output)

    _check_before_running(context, model)
    with full_precision(), ExitStack() as stack:
        progress.begin("Reading samples")
        splits = _split_data(config, model, output, stack)
        # First, so that test samples which do not fit the model are refused before the slow part.
        evaluator = _run_dense_model(config, model, splits, stack, progress)
        pruning = Pruning(config, context, model, splits, stack, progress)
        outcome = pruning.first_outcome(evaluator, output)
        while True:
            outcome = pruning.recovered(outcome)
            outcome = _checked(outcome, model, output, (splits.train or splits.test).inputs[0])
            outcome = outcome.noting(splits.warnings, splits.remarks)
            if evaluator is None:
                return _unmeasured(outcome, output)
            progress.begin("Comparing")
            outcome, comparison = compare_with_dense(outcome, output, evaluator)
            if (smaller := pruning.smaller_after_miss(comparison)) is None:
                break
            outcome = smaller
        check_goal(goal, comparison, context.plan.advice_on_format)
        warnings = comparison_warnings(config, outcome, comparison, model, splits.test, evaluator)
    return outcome, outcome.noting(warnings).report(comparison)


def _check_before_running(context: Context[Plan | ShrinkPlan], model: Model) -> None:
    if context.plan.recipe.recover:
        as_trainable(model)
    for name, target in context.plan.targets.items() if isinstance(context.plan, Plan) else ():
        score_target(target, context.tensor(name))  # This names a weight that holds NaN.


def _split_data(config: RunConfig, model: Model, output: AnyOutput, stack: ExitStack) -> Splits:
    recipe = config.recipe
    splits = load_splits(
        config.calibration,
        config.evaluation,
        model,
        stack,
        needs_validation=bool(recipe.recover or recipe.searches or recipe.drop_layers),
        needs_test=bool(recipe.searches or (recipe.goal and recipe.goal.needs_samples)),
    )
    if isinstance(output, ExportedOutput):
        output.calibration = splits.train
        output.checking = splits.test if splits.test.count else splits.train
    return splits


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


def _checked(outcome: Outcome, model: Model, output: AnyOutput, inputs: Inputs) -> Outcome:
    """Check that a cut model, and then an exported file, compute what they should."""
    if outcome.edits.changes_shapes:
        check_cut(outcome, model, outcome.applied_to(model), inputs)
    return outcome.noting(output.check(outcome))


def _unmeasured(outcome: Outcome, output: AnyOutput) -> tuple[Outcome, Report]:
    check_size(outcome.context.plan.recipe.goal, lambda: output.size(outcome))
    return outcome, outcome.report()
