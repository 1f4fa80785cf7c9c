"""Chooses the units to cut out of each group, with or without samples."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from typing import Any

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from pruner.errors import RecipeError
from pruner.masks.units import select_units, unit_magnitudes, units_in_use, zero_indices
from pruner.methods.calibration.layerwise import free_bias, refitted_bias
from pruner.methods.calibration.numbers import widened
from pruner.methods.calibration.observation import Observed, Observer
from pruner.methods.calibration.readers import Costs, Reader, Reads, readers_of
from pruner.methods.context import CalibrationContext, Context, Read
from pruner.methods.outcome import Outcome
from pruner.models.protocol import LinearOp, SequentialPass
from pruner.recipes.recipe import Recipe
from pruner.recipes.shrinking import ShrinkPlan, bare_plan
from pruner.weights.groups import Group, removed_indices
from pruner.weights.tensors import TensorInfo

_NOTABLE_SHARE = 0.05
_FILLED = "refitting filled zeros that the model had; prune the shrunk model's blocks again"


def by_magnitude(context: Context) -> Outcome:
    outcome = Outcome(context.plan, context.read)
    for group, width in widths_of(context).items():
        outcome.kept_units[group] = best_units(unit_magnitudes(group, context.read), width)
    return outcome


def by_reconstruction(context: CalibrationContext, costs: Costs | None = None) -> Outcome:
    """Take the readers in order, and refit each toward the dense model's output.

    A reader that has a group to itself chooses its units then. Any other group is decided
    first, by its `costs` to all of its readers in the dense model.
    """
    widths = widths_of(context)
    readers = readers_of(widths)
    counts = Counter(group for reads in readers.values() for group, _ in reads)
    alone = {reads[0][0] for reads in readers.values() if len(reads) == counts[reads[0][0]] == 1}
    shared = [group for group in widths if group not in alone]
    if costs is None:
        costs = total_costs(reader.costs() for _, reader in dense_readers(context, shared))

    outcome = Outcome(context.plan, context.read)
    for group in shared:
        scores = costs[group] if group in costs else unit_magnitudes(group, context.read)
        outcome.kept_units[group] = best_units(scores, widths[group])
    context.progress.begin("Shrinking")
    with closing(context.model.sequential_pass(readers, context.batches)) as walk:
        observer = Observer(context, walk)
        for name, seen in observer:
            if isinstance(seen, str):
                _silence(context, outcome, walk, name, readers[name])
                outcome.notes[name] = f"not refitted: {seen}"
            else:
                _refit(context, outcome, walk, readers[name], *seen)
    outcome.warnings += observer.warnings()
    return outcome


def plan_dead_units(
    recipe: Recipe, tensors: Sequence[TensorInfo], groups: Sequence[Group], read: Read
) -> ShrinkPlan:
    """The widths that leave out just the units which nothing reads."""
    widths, whole = {}, {}
    for group in groups:
        alive = group.width if group.obstacle else np.count_nonzero(units_in_use(group, read))
        if max(alive, 1) < group.width:
            widths[group] = max(int(alive), 1)
        else:
            whole[group] = group.obstacle or "none of its units is dead"
    if not widths:
        raise RecipeError(
            "nothing can be cut: no unit is dead. Give a recipe, such as Recipe(shrink=0.5), "
            "or first train with one in PruningCallback"
        )
    return bare_plan(recipe, tensors, groups, widths, whole)


def dense_readers(
    context: CalibrationContext, groups: Iterable[Group]
) -> Iterator[tuple[LinearOp, Reader]]:
    """Each reader of `groups` that can be calibrated, as it is in the dense model."""
    if readers := readers_of(groups):
        context.progress.begin("Weighing units")
        with closing(context.model.sequential_pass(readers, context.batches)) as walk:
            for name, seen in Observer(context, walk):
                if not isinstance(seen, str):
                    yield seen[0], _reader(context, readers[name], *seen)


def total_costs(each_readers: Iterable[Costs]) -> Costs:
    total: Costs = {}
    for costs in each_readers:
        total |= {group: own + total.get(group, 0) for group, own in costs.items()}
    return total


def best_units(scores: Any, width: int) -> NDArray[np.bool_]:
    kept: NDArray[np.bool_] = select_units(tf.convert_to_tensor(scores), width).numpy()
    return kept


def widths_of(context: Context) -> Mapping[Group, int]:
    assert isinstance(context.plan, ShrinkPlan)
    return context.plan.widths


def _reader(context: Context, reads: Reads, site: LinearOp, observed: Observed) -> Reader:
    has_free_bias = free_bias(context.plan, site) is not None
    return Reader(context.tensor(site.kernel), site.form, reads, observed, has_free_bias)


def _silence(
    context: Context, outcome: Outcome, walk: SequentialPass, name: str, reads: Reads
) -> None:
    kept = outcome.kept_units
    for group, _ in reads:
        if group not in kept:
            kept[group] = best_units(
                unit_magnitudes(group, context.read), widths_of(context)[group]
            )
    removed = removed_indices({group: kept[group] for group, _ in reads}, ["reads"])
    walk.substitute(name, zero_indices(context.tensor(name), removed.get(name, {})))


def _refit(
    context: Context,
    outcome: Outcome,
    walk: SequentialPass,
    reads: Reads,
    site: LinearOp,
    observed: Observed,
) -> None:
    reader, group = _reader(context, reads, site, observed), reads[0][0]
    if group not in outcome.kept_units:
        outcome.kept_units[group] = np.isinf(reader.costs(keep=widths_of(context)[group])[group])
    kernel = reader.refit(outcome.kept_units)
    filled = tf.math.count_nonzero((reader.kernel == 0) & (kernel != 0))
    if int(filled) > _NOTABLE_SHARE * int(tf.size(kernel)) and _FILLED not in outcome.warnings:
        outcome.warnings.append(_FILLED)
    matrices = site.form.matrices(widened(kernel))
    bias, shift = refitted_bias(context, site, observed, matrices)
    for name, values in {site.kernel: kernel, **bias}.items():
        outcome.refitted[name] = values
        walk.substitute(name, values)
    outcome.errors[site.kernel] = observed.relative_error(matrices, shift)
