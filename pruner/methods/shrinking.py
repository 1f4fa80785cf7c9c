"""Structured pruning: chooses the units to cut out of each group, with or without samples.

A unit is a channel, a neuron or an attention head. A group is a set of units of which any may be
removed, and its width is their number. Its readers are the kernels that take it as input. A unit's
cost is the squared error that its removal adds to the outputs of those readers.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from typing import Any

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from pruner.errors import RecipeError
from pruner.masks.units import select_units, unit_magnitudes, units_in_use, zero_indices
from pruner.methods.calibration.collection import StatisticsCollector
from pruner.methods.calibration.readers import Costs, Reader, readers_of
from pruner.methods.context import CalibrationContext, Context, Read
from pruner.methods.edits import Edits
from pruner.methods.outcome import KernelResult, Outcome
from pruner.models.protocol import as_shrinkable
from pruner.recipes.recipe import Recipe
from pruner.recipes.shrinking import ShrinkPlan
from pruner.weights.groups import Group, removed_indices
from pruner.weights.tensors import TensorInfo

_NOTABLE_SHARE = 0.05
_FILLED = "refitting filled zeros that the model had; prune the shrunk model's blocks again"


def by_magnitude(context: Context[ShrinkPlan]) -> Outcome:
    """Keep the units whose weights are largest, and refit nothing."""
    kept = {group: _largest_units(context, group) for group in context.plan.widths}
    return Outcome(context, Edits(kept_units=kept, dropped=context.plan.dropped))


def by_reconstruction(
    context: CalibrationContext[ShrinkPlan], costs: Costs | None = None
) -> Outcome:
    """Choose the units to keep, and refit each reader in turn to give its dense output.

    If a group has one reader, and that reads no other group that is cut, its units are chosen when
    that reader is refitted, so the choice reflects the cuts before it. Every other group is decided
    first, by the sum of its costs to all its readers in the dense model. Pass `costs` if those sums
    are known already.
    """
    plan, widths = context.plan, context.plan.widths
    readers = readers_of(widths, plan.dropped_tensors)
    counts = Counter(group for reads in readers.values() for group, _ in reads)
    alone = {reads[0][0] for reads in readers.values() if len(reads) == counts[reads[0][0]] == 1}
    shared = [group for group in widths if group not in alone]
    if costs is None:
        costs = total_costs(reader.costs() for reader in dense_readers(context, shared))
    kept = {group: best_units(costs[group], widths[group]) for group in shared if group in costs}
    kept |= {group: _largest_units(context, group) for group in shared if group not in costs}

    values: dict[str, tf.Tensor] = {}
    kernels = {}
    refitted = dict.fromkeys(_kernels_after_dropped_layers(plan), ()) | readers
    model, dropped = as_shrinkable(context.model), [layer.name for layer in plan.dropped]
    skipped = dropped if plan.refits_later_layers else []
    with closing(model.sequential_pass(refitted, context.batches, skipped)) as layer_pass:
        collector = StatisticsCollector(
            context, layer_pass, "Shrinking", weighted=True, readers=readers
        )
        for name, statistics in collector:
            groups = [group for group, _ in refitted[name]]
            if isinstance(statistics, str) and not groups:
                continue
            if isinstance(statistics, str):
                kept |= {g: _largest_units(context, g) for g in groups if g not in kept}
                removed = removed_indices({group: kept[group] for group in groups}, ["reads"])
                changes = {name: zero_indices(context.tensor(name), removed.get(name, {}))}
                kernels[name] = KernelResult(note=f"not refitted: {statistics}")
            else:
                reader = Reader(context, statistics, refitted[name])
                for group in (group for group in groups if group not in kept):
                    kept[group] = np.isinf(reader.costs(keep=widths[group])[group])
                changes, error = reader.refit(kept)
                values |= changes
                kernels[name] = KernelResult(error=error)
            for changed, tensor in changes.items():
                layer_pass.substitute(changed, tensor)
    fills_zeros = any(_fills_zeros(context.tensor(n), values[n]) for n in refitted if n in values)
    warnings = (*[_FILLED] * fills_zeros, *collector.warnings())
    edits = Edits(values=values, kept_units=kept, dropped=plan.dropped)
    return Outcome(context, edits, kernels, warnings)


def plan_dead_units(
    recipe: Recipe, tensors: Sequence[TensorInfo], groups: Sequence[Group], read: Read
) -> ShrinkPlan:
    """Plan to remove only the dead units: those whose weights are zero in every reader."""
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
    return ShrinkPlan(recipe, tuple(tensors), (), tuple(groups), widths, whole)


def dense_readers(
    context: CalibrationContext[ShrinkPlan], groups: Iterable[Group]
) -> Iterator[Reader]:
    """Yield each reader of `groups` that can be calibrated, with statistics of the dense model."""
    if readers := readers_of(groups):
        with closing(context.model.sequential_pass(readers, context.batches)) as layer_pass:
            collector = StatisticsCollector(
                context, layer_pass, "Scoring units", weighted=True, readers=readers
            )
            for name, statistics in collector:
                if not isinstance(statistics, str):
                    yield Reader(context, statistics, readers[name])


def total_costs(costs_by_reader: Iterable[Costs]) -> Costs:
    """Add up what each unit costs to all of its readers."""
    total: Costs = {}
    for costs in costs_by_reader:
        total |= {group: unit_costs + total.get(group, 0) for group, unit_costs in costs.items()}
    return total


def best_units(scores: Any, width: int) -> NDArray[np.bool_]:
    """Return True for the `width` units with the highest scores."""
    kept: NDArray[np.bool_] = select_units(tf.convert_to_tensor(scores), width).numpy()
    return kept


def _kernels_after_dropped_layers(plan: ShrinkPlan) -> list[str]:
    """Return the kernels that can make up for dropped layers, if the plan asks them to."""
    if not (plan.dropped and plan.refits_later_layers):
        return []
    earlier = plan.layers[: plan.layers.index(plan.dropped[0])]
    unaffected = plan.dropped_tensors.union(*(layer.tensors for layer in earlier))
    return [
        info.name
        for info in plan.tensors
        if info.role == "kernel" and info.name not in unaffected and plan.may_refit(info.name)
        if not info.follows
    ]


def _largest_units(context: Context[ShrinkPlan], group: Group) -> NDArray[np.bool_]:
    return best_units(unit_magnitudes(group, context.read), context.plan.widths[group])


def _fills_zeros(dense: tf.Tensor, refitted: tf.Tensor) -> bool:
    filled = tf.math.count_nonzero((dense == 0) & (refitted != 0))
    return int(filled) > _NOTABLE_SHARE * int(tf.size(dense))
