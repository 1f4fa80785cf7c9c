"""Writes a pruned copy of a checkpoint, in the checkpoint's own format."""

from pathlib import Path

from pruner.formats.protocol import Checkpoint
from pruner.formats.safetensors.sharded import Sharded
from pruner.masks.targets import allocate_by_magnitude
from pruner.methods.magnitude import StreamingMagnitudePruning
from pruner.methods.outcome import Outcome
from pruner.models.protocol import Model, as_shrinkable
from pruner.recipes.plan import Plan
from pruner.reporting.build import final_report
from pruner.reporting.progress import Progress, WeightCounter
from pruner.reporting.report import Report
from pruner.workflows.shards.cluster import Workers
from pruner.workflows.shards.run import write_shards


def write_outcome(
    outcome: Outcome, model: Model | None, checkpoint: Checkpoint, path: Path
) -> None:
    """Write the result of a run. A model whose shapes have changed saves itself."""
    if model and outcome.edits.changes_shapes:
        as_shrinkable(outcome.applied_to(model)).save(path, checkpoint, outcome.changed_tensors)
    else:
        checkpoint.write_copy(path, outcome.changed_tensors, outcome.pruned)


def stream_by_magnitude(
    plan: Plan, checkpoint: Checkpoint, path: Path, progress: Progress, cluster: Workers | None
) -> Report:
    """Prune by magnitude while writing, with one tensor at a time in memory."""
    progress.begin("Pruning")
    counter = WeightCounter(plan.changed, progress)
    if isinstance(checkpoint, Sharded):
        return write_shards(checkpoint, path, plan, counter, cluster)
    sparsities = allocate_by_magnitude(plan, checkpoint.read)
    pruning = StreamingMagnitudePruning(plan, checkpoint.read, sparsities, counter.add)
    checkpoint.write_copy(path, plan.changed, pruning.pruned)
    return final_report(plan, pruning.rows)
