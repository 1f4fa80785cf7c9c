"""Prunes a checkpoint into a new one of the same format, one tensor at a time."""

import os
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from pruner.errors import PrunerError, RecipeError
from pruner.formats import locate, open_checkpoint
from pruner.formats.output import check_suffix, staged_output
from pruner.formats.protocol import Checkpoint
from pruner.plan import Plan, make_plan
from pruner.recipe import Recipe
from pruner.report import Report
from pruner.reporting.build import dry_run_report, warn_of

Progress = Callable[[int, int], None]


def prune_checkpoint(
    input: str | os.PathLike[str],
    output: str | os.PathLike[str] | None,
    recipe: Recipe,
    *,
    force: bool = False,
    dry_run: bool = False,
    progress: Progress | None = None,
) -> Report:
    """Write a copy of a checkpoint with whole blocks set to zero and all else intact.

    The input is never changed, and the output appears whole or not at all.

    Args:
        input: A file, a folder, a TensorFlow checkpoint prefix, or `hf://org/name`.
        output: Where to write. Only a dry run can do without it.
        recipe: What to prune. Its own `input` and `output` are not used here.
        force: Replace an existing output.
        dry_run: Only report the plan, reading no weights and writing nothing.
        progress: Called, from any thread, with the number of weights done and their total.
    """
    source = locate(input)
    with open_checkpoint(source) as checkpoint:
        _check_calibration(recipe, source)
        plan = make_plan(recipe, checkpoint.tensors)
        if dry_run:
            return warn_of(dry_run_report(plan))
        if output is None:
            raise PrunerError("no output was given")
        if source.is_file():
            check_suffix(output, source.suffix)
        with staged_output(output, inputs=checkpoint.files, force=force) as staged:
            if recipe.calibration:
                from pruner.calibration.keras_file import write_calibrated

                samples = recipe.calibration.data
                report = write_calibrated(checkpoint, staged, plan, samples, progress)
            else:
                report = _write_pruned(checkpoint, staged, plan, progress or (lambda *_: None))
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


def _write_pruned(checkpoint: Checkpoint, path: Path, plan: Plan, progress: Progress) -> Report:
    from pruner.engine import MagnitudePruning  # A dry run need not wait for TensorFlow.

    changed = plan.targets.keys() | plan.followers.keys()
    sizes = {info.name: info.size for info in plan.tensors if info.name in changed}
    done, total = 0, sum(sizes.values())
    counting = threading.Lock()
    progress(done, total)
    pruning = MagnitudePruning(plan, checkpoint.read)

    def replace(name: str) -> NDArray[Any]:
        nonlocal done
        values = pruning.pruned(name)
        with counting:
            done += sizes[name]
            progress(done, total)
        return values

    checkpoint.write_copy(path, changed, replace)
    return pruning.report()
