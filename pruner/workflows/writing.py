"""Prunes a checkpoint and writes the result: from its weights alone, or by running its model."""

from contextlib import closing
from pathlib import Path

from pruner.formats.protocol import Checkpoint
from pruner.formats.safetensors.sharded import Sharded
from pruner.masks.targets import allocate_by_magnitude
from pruner.methods.context import Context
from pruner.methods.magnitude import StreamingMagnitudePruning
from pruner.methods.outcome import Outcome
from pruner.models.protocol import Model, as_shrinkable
from pruner.recipes.plan import Plan
from pruner.recipes.shrinking import ShrinkPlan
from pruner.reporting.build import final_report
from pruner.reporting.progress import Progress, WeightCounter
from pruner.reporting.report import Report
from pruner.workflows.run_config import RunConfig
from pruner.workflows.shards.cluster import Workers
from pruner.workflows.shards.run import write_shards


def run_and_write(
    config: RunConfig,
    plan: Plan | ShrinkPlan,
    model: Model,
    checkpoint: Checkpoint,
    path: Path,
    progress: Progress,
) -> Report:
    """Carry out a run on a checkpoint's model, and write its result to `path`."""
    # Not at the top, where these would slow down a run that needs only the weights.
    from pruner.workflows.outputs import ExportedOutput, NativeOutput
    from pruner.workflows.running import run

    def write(outcome: Outcome, folder: Path) -> None:
        changed, target = outcome.changed_tensors, folder / path.name
        if outcome.edits.changes_shapes:
            as_shrinkable(outcome.applied_to(model)).save(target, checkpoint, changed)
        else:
            checkpoint.write_copy(target, changed, outcome.pruned)

    context, quantize = Context(plan, checkpoint.read), config.recipe.quantize
    if config.runtime is None:
        outcome, report = run(config, context, model, NativeOutput(model, write), progress)
        progress.begin("Writing")
        write(outcome, path.parent)
        return report
    config.runtime.check_model(model, quantize, has_samples=config.calibration is not None)
    with closing(ExportedOutput(model, config.runtime, quantize, path, progress)) as exported:
        outcome, report = run(config, context, model, exported, progress)
        exported.publish(outcome)
    return report


def prune_weights(
    config: RunConfig,
    plan: Plan,
    checkpoint: Checkpoint,
    path: Path,
    progress: Progress,
    cluster: Workers | None,
) -> Report:
    """Prune without a model. By magnitude, only one tensor at a time is in memory."""
    progress.begin("Pruning")
    if config.method == "magnitude":
        report = _stream_by_magnitude(plan, checkpoint, path, progress, cluster)
    else:
        outcome = config.method_function()(Context(plan, checkpoint.read))
        checkpoint.write_copy(path, outcome.changed_tensors, outcome.pruned)
        report = outcome.report()
    return report.model_copy(update={"remarks": (*report.remarks, config.unmeasured_remark)})


def _stream_by_magnitude(
    plan: Plan, checkpoint: Checkpoint, path: Path, progress: Progress, cluster: Workers | None
) -> Report:
    counter = WeightCounter(plan.changed, progress)
    if isinstance(checkpoint, Sharded):
        return write_shards(checkpoint, path, plan, counter, cluster)
    sparsities = allocate_by_magnitude(plan, checkpoint.read)
    pruning = StreamingMagnitudePruning(plan, checkpoint.read, sparsities, counter.add)
    checkpoint.write_copy(path, plan.changed, pruning.pruned)
    return final_report(plan, pruning.rows)
