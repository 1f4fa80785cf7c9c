"""Writes an outcome as a copy of its checkpoint, one tensor at a time."""

from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from pruner.formats.protocol import Checkpoint
from pruner.formats.safetensors.sharded import Sharded
from pruner.methods.magnitude import MagnitudePruning
from pruner.methods.outcome import Outcome
from pruner.reporting.progress import Progress, WeightCounter
from pruner.reporting.report import Report
from pruner.workflows.shards.cluster import Workers
from pruner.workflows.shards.run import write_shards


def write_outcome(
    outcome: Outcome,
    checkpoint: Checkpoint,
    path: Path,
    progress: Progress | None,
    cluster: Workers | None,
) -> Report:
    changed, is_lazy = outcome.changed_with_copies, isinstance(outcome, MagnitudePruning)
    # Any other outcome has done its work, and has told its progress.
    counter = WeightCounter(changed, progress if is_lazy else None)
    if is_lazy and isinstance(checkpoint, Sharded):
        return write_shards(checkpoint, path, outcome.plan, counter, cluster)

    def replace(name: str) -> NDArray[Any]:
        values = outcome.pruned(name)
        counter.add(name)
        return values

    checkpoint.write_copy(path, changed, replace)
    return outcome.report()
