"""Prunes a checkpoint into a new one of the same format, or into an exported file."""

import os
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

from pruner.errors import PrunerError
from pruner.formats import locate, open_checkpoint
from pruner.formats.folders import bytes_in
from pruner.formats.model_card import start_card_with
from pruner.formats.output import check_keras_name, check_output, check_suffix, staged_output
from pruner.formats.protocol import Checkpoint
from pruner.formats.safetensors.sharded import Sharded
from pruner.models import kind_of
from pruner.models.torch_modes import default_torch_modes
from pruner.recipes.plan import Plan, make_plan
from pruner.recipes.recipe import Recipe, check_is_recipe
from pruner.reporting.build import dry_run_report, warn_of
from pruner.reporting.model_card import card_note
from pruner.reporting.progress import Progress, ProgressCallback, progress_or_bar
from pruner.reporting.report import Report
from pruner.workflows.run_config import RunConfig, check_output_fits, plan_cuts, ready_to_cut
from pruner.workflows.shards.cluster import ray_workers
from pruner.workflows.shards.journal import resume_key
from pruner.workflows.verdict import check_size


def prune_checkpoint(
    input: str | os.PathLike[str],
    output: str | os.PathLike[str] | None,
    recipe: Recipe,
    *,
    force: bool = False,
    dry_run: bool = False,
    progress: ProgressCallback | None = None,
    ray: str | None = None,
) -> Report:
    """Write a copy of a checkpoint with whole blocks set to zero, or whole units cut out.

    The input is never changed, and the output appears whole or not at all. A run on several
    safetensors shards resumes from those that an interrupted one finished.

    Args:
        input: A file, a folder, a TensorFlow checkpoint prefix, or `hf://org/name`.
        output: Where to write. A name that ends in .onnx or .tflite is exported for that runtime.
            Only a dry run can do without it.
        recipe: What to prune. Its own `input` and `output` are not used here.
        force: Replace an existing output.
        dry_run: Only report the plan, and write nothing. Weights are read only for `shrink`.
        progress: Called, from any thread, with the work that is done and its total. Each stage
            of a run counts from zero. If it has a parameter `stage`, that gets the stage's name.
        ray: The address of a Ray cluster, "HOST:PORT" or "auto", that prunes safetensors shards.
    """
    check_is_recipe(recipe)
    config = RunConfig.of_files(recipe, output)
    # All that can be refused before a download.
    check_output_fits(recipe, config.runtime)
    if (missing := config.missing_files()) and not dry_run:
        raise PrunerError(missing[0])
    if output is not None and not dry_run:
        check_output(output, force=force)
    config.check_can_export()
    source = locate(input)
    with open_checkpoint(source) as checkpoint, default_torch_modes():
        kind = kind_of(source, config.model_is_for) if config.model_is_for else None
        config.check()
        config.check_can_export(source)
        if ray is not None:
            _check_ray_fits(config, checkpoint, source)

        model = None
        if kind and recipe.shrinks:
            model = ready_to_cut(config, kind.open(source, checkpoint))
        tensors = checkpoint.tensors
        plan = plan_cuts(config, tensors, model, dry_run) if model else make_plan(recipe, tensors)
        plan = replace(plan, warnings=(*plan.warnings, *config.output_warnings(), *missing))
        if dry_run:
            return warn_of(dry_run_report(plan))
        if output is None:
            raise PrunerError("no output was given")
        _check_output_name(output, config, source, checkpoint, runs_model=kind is not None)
        resumable = isinstance(checkpoint, Sharded) and len(checkpoint.shards) > 1 and not kind
        key = resume_key(recipe, checkpoint.files) if resumable else None
        with (
            staged_output(output, inputs=checkpoint.files, force=force, resume_key=key) as staged,
            nullcontext() if ray is None else ray_workers(ray) as cluster,
        ):
            # Only now, because a refusal need not wait for TensorFlow.
            from pruner.workflows import writing

            if kind:
                model = model or kind.open(source, checkpoint)
                with progress_or_bar(progress) as advance:
                    report = writing.run_and_write(config, plan, model, checkpoint, staged, advance)
            elif isinstance(plan, Plan):
                advance = Progress(progress)
                report = writing.prune_weights(config, plan, checkpoint, staged, advance, cluster)
            if staged.is_dir():
                start_card_with(staged, card_note(report))
            check_size(recipe.goal, lambda: bytes_in(staged.parent))
    return warn_of(report)


def _check_output_name(
    output: str | os.PathLike[str],
    config: RunConfig,
    source: Path,
    checkpoint: Checkpoint,
    runs_model: bool,
) -> None:
    """Refuse a name that does not fit what will be written, now and not after the slow part."""
    if config.runtime:
        check_suffix(output, config.runtime.suffix)
    elif source.is_file():
        check_suffix(output, source.suffix)
        if runs_model:
            check_keras_name(output, source.suffix)
    elif runs_model and (config.recipe.shrinks or not isinstance(checkpoint, Sharded)):
        check_suffix(output, "")


def _check_ray_fits(config: RunConfig, checkpoint: Checkpoint, source: Path) -> None:
    if not isinstance(checkpoint, Sharded):
        raise PrunerError(f"Ray prunes only safetensors checkpoints, and {source} is none")
    if config.model_is_for or config.method != "magnitude":
        cause = config.model_is_for or f"method: {config.method}"
        raise PrunerError(f"Ray prunes shard by shard, by magnitude, so it cannot serve {cause}")
