"""Writes an outcome as a copy of its checkpoint, one tensor at a time."""

from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pruner.formats.protocol import Checkpoint
from pruner.formats.safetensors.model_folder import ModelFolder
from pruner.formats.safetensors.sharded import Sharded
from pruner.methods.magnitude import MagnitudePruning
from pruner.methods.outcome import Outcome
from pruner.reporting.progress import Progress, WeightCounter
from pruner.reporting.report import Report
from pruner.weights.groups import removed_indices
from pruner.workflows.running import Result
from pruner.workflows.shards.cluster import Workers
from pruner.workflows.shards.run import write_shards


def write_result(
    result: Result,
    checkpoint: Checkpoint,
    path: Path,
    progress: Progress | None,
    cluster: Workers | None,
) -> Report:
    outcome, small = result
    if small is not None:
        _write_cut(outcome, small, checkpoint, path)
        return outcome.report()
    changed, is_lazy = outcome.changed_with_copies, isinstance(outcome, MagnitudePruning)
    # Any other outcome has done its work, and has told its progress.
    counter = WeightCounter(changed, progress if is_lazy else None)
    if is_lazy and isinstance(checkpoint, Sharded):
        report = write_shards(checkpoint, path, outcome.plan, counter, cluster)
        return report.model_copy(update={"remarks": tuple(outcome.remarks)})

    def replace(name: str) -> NDArray[Any]:
        values = outcome.pruned(name)
        counter.add(name)
        return values

    checkpoint.write_copy(path, changed, replace)
    return outcome.report()


def _write_cut(outcome: Outcome, small: Any, checkpoint: Checkpoint, path: Path) -> None:
    """A Hugging Face folder keeps its stored names, types and shards. Keras saves by itself."""
    if not isinstance(checkpoint, ModelFolder):
        small.model.save(path, zipped=path.suffix == ".keras")
        return
    removed, changed = removed_indices(outcome.kept_units), outcome.changed_with_copies
    shapes = {row.name: row.new_shape for row in outcome.report().tensors if row.new_shape}

    def replace(name: str) -> NDArray[Any]:
        values = outcome.pruned(name) if name in changed else checkpoint.read(name)
        for axis, indices in removed.get(name, {}).items():
            values = np.delete(values, indices, axis)
        return values

    checkpoint.write_resized(path, shapes, {*changed, *shapes}, replace, small.config_changes)
