"""Writes an outcome as a copy of its checkpoint, one tensor at a time."""

from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from pruner.formats.protocol import Checkpoint
from pruner.formats.safetensors.sharded import Sharded
from pruner.methods.magnitude import MagnitudePruning
from pruner.reporting.progress import Progress, WeightCounter
from pruner.reporting.report import Report
from pruner.workflows.running import Result
from pruner.workflows.shards.cluster import Workers
from pruner.workflows.shards.run import write_shards


def write_result(
    result: Result,
    checkpoint: Checkpoint,
    path: Path,
    progress: Progress,
    cluster: Workers | None,
) -> Report:
    outcome, small = result
    progress.begin("Writing" if outcome.kept_units or outcome.kept else "Pruning")
    if small is not None:
        small.save(path, checkpoint, outcome.changed_with_copies)
        return outcome.report()
    changed, is_lazy = outcome.changed_with_copies, isinstance(outcome, MagnitudePruning)
    # Any other outcome has done its work, and has told its progress.
    counter = WeightCounter(changed, progress if is_lazy else Progress())
    if is_lazy and isinstance(checkpoint, Sharded):
        report = write_shards(checkpoint, path, outcome.plan, counter, cluster)
        return report.model_copy(update={"remarks": tuple(outcome.remarks)})

    def replace(name: str) -> NDArray[Any]:
        values = outcome.pruned(name)
        counter.add(name)
        return values

    checkpoint.write_copy(path, changed, replace)
    return outcome.report()
