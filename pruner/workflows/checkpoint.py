"""Prunes a checkpoint into a new one of the same format, one tensor at a time."""

import os
from contextlib import nullcontext
from pathlib import Path

from pruner.errors import PrunerError, RecipeError
from pruner.formats import locate, open_checkpoint
from pruner.formats.output import check_suffix, staged_output
from pruner.formats.protocol import Checkpoint
from pruner.formats.safetensors.sharded import Sharded
from pruner.recipes.plan import Plan, make_plan
from pruner.recipes.recipe import Recipe, check_is_recipe
from pruner.reporting.build import dry_run_report, final_report, warn_of
from pruner.reporting.progress import Progress, WeightCounter
from pruner.reporting.report import Report
from pruner.workflows.shards.cluster import ray_workers
from pruner.workflows.shards.journal import resume_key


def prune_checkpoint(
    input: str | os.PathLike[str],
    output: str | os.PathLike[str] | None,
    recipe: Recipe,
    *,
    force: bool = False,
    dry_run: bool = False,
    progress: Progress | None = None,
    ray: str | None = None,
) -> Report:
    """Write a copy of a checkpoint with whole blocks set to zero and all else intact.

    The input is never changed, and the output appears whole or not at all. A run on several
    safetensors shards resumes from those that an interrupted one finished.

    Args:
        input: A file, a folder, a TensorFlow checkpoint prefix, or `hf://org/name`.
        output: Where to write. Only a dry run can do without it.
        recipe: What to prune. Its own `input` and `output` are not used here.
        force: Replace an existing output.
        dry_run: Only report the plan, reading no weights and writing nothing.
        progress: Called, from any thread, with the number of weights done and their total.
        ray: The address of a Ray cluster, "HOST:PORT" or "auto", that prunes safetensors shards.
    """
    check_is_recipe(recipe)
    source = locate(input)
    with open_checkpoint(source) as checkpoint:
        _check_calibration(recipe, source)
        if ray is not None and not isinstance(checkpoint, Sharded):
            raise PrunerError(f"Ray prunes only safetensors checkpoints, and {source} is none")
        plan = make_plan(recipe, checkpoint.tensors)
        if dry_run:
            return warn_of(dry_run_report(plan))
        if output is None:
            raise PrunerError("no output was given")
        if source.is_file():
            check_suffix(output, source.suffix)
        resumable = isinstance(checkpoint, Sharded) and len(checkpoint.shards) > 1
        key = resume_key(recipe, checkpoint.files) if resumable else None
        with staged_output(output, inputs=checkpoint.files, force=force, resume_key=key) as staged:
            counter = WeightCounter(plan.changed, progress)
            if recipe.calibration:
                from pruner.workflows.keras_file import write_calibrated

                samples = recipe.calibration.data
                report = write_calibrated(checkpoint, staged, plan, samples, progress)
            elif isinstance(checkpoint, Sharded):
                report = _write_shards(
                    checkpoint, staged, plan, counter, ray
                )
            else:
                report = _write_whole(
                    checkpoint, staged, plan, counter
                )
    return warn_of(report)


def _check_calibration(recipe: Recipe, source: Path) -> None:
    if not recipe.calibration and recipe.method in (None, "magnitude"):
        return
    if source.suffix.lower() != ".keras":
        raise RecipeError(
            f"calibration runs the model, so it needs a .keras input, not {source.name}. "
            "In Python, build the model, load these weights into it, and call "
            "pruner.prune_model(model, recipe, calibration=samples)"
        )
    if not recipe.calibration:
        raise RecipeError(
            f"method: {recipe.method} needs sample input; add `calibration: {{data: samples.npz}}`"
        )


def _write_shards(
    checkpoint: Sharded, path: Path, plan: Plan, counter: WeightCounter, ray: str | None
) -> Report:
    with nullcontext() if ray is None else ray_workers(ray) as cluster:
        from pruner.workflows.shards.run import (
            write_shards,  # After a wrong address has been refused.
        )

        return write_shards(checkpoint, path, plan, counter, cluster)


def _write_whole(checkpoint: Checkpoint, path: Path, plan: Plan, counter: WeightCounter) -> Report:
    from pruner.methods.magnitude import MagnitudePruning  # A dry run need not wait for TensorFlow.

    pruning = MagnitudePruning(plan, checkpoint.read, on_pruned=counter.add)
    checkpoint.write_copy(path, plan.changed, pruning.pruned)
    return final_report(plan, pruning.rows)
