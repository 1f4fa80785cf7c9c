"""Prunes a checkpoint into a new one of the same format, one tensor at a time."""

import os
from contextlib import nullcontext
from typing import TYPE_CHECKING

from pruner.errors import PrunerError
from pruner.formats import locate, open_checkpoint
from pruner.formats.output import check_suffix, staged_output
from pruner.formats.safetensors.sharded import Sharded
from pruner.models import kind_of
from pruner.recipes.methods import METHODS
from pruner.recipes.plan import make_plan
from pruner.recipes.recipe import Recipe, check_is_recipe
from pruner.reporting.build import dry_run_report, warn_of
from pruner.reporting.progress import Progress
from pruner.reporting.report import Report
from pruner.workflows.one_shot import method_for, run_method
from pruner.workflows.shards.cluster import ray_workers
from pruner.workflows.shards.journal import resume_key

if TYPE_CHECKING:
    from pruner.models.protocol import Model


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
        if recipe.calibration or (recipe.method and METHODS[recipe.method].needs == "samples"):
            kind_of(source)
        remedy = "add `calibration: {data: samples.npz}`"
        method = method_for(recipe, recipe.calibration is not None, remedy)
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
        with (
            staged_output(output, inputs=checkpoint.files, force=force, resume_key=key) as staged,
            nullcontext() if ray is None else ray_workers(ray) as cluster,
        ):
            # Only now, because a refusal need not wait for TensorFlow.
            from pruner.workflows.writing import write_outcome

            def open_model() -> "Model":
                return kind_of(source).open(source, checkpoint)

            outcome = run_method(method, plan, checkpoint.read, open_model, progress=progress)
            report = write_outcome(outcome, checkpoint, staged, progress, cluster)
    return warn_of(report)
