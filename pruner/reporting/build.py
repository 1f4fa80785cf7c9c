"""Makes a `Report` from a plan and what came of it."""

import math
import warnings
from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from pruner.errors import PruningWarning, RecipeError
from pruner.recipes.plan import Plan, Target
from pruner.recipes.shrinking import ShrinkPlan
from pruner.reporting.data import LayerReport
from pruner.reporting.picture import mask_picture
from pruner.reporting.report import GroupReport, Report, TensorReport
from pruner.weights.groups import KeptUnits, first_units, remaining_shape, removed_indices


def describe(target: Target, kept: NDArray[np.bool_], **details: object) -> TensorReport:
    """The row of a tensor whose `kept` blocks are known. `details` are further fields."""
    return TensorReport.of(
        target.info,
        block=target.options.block,
        removed=target.grid.weights - target.grid.weights_in(kept),
        picture=mask_picture(kept),
        **details,
    )


def dry_run_report(plan: Plan | ShrinkPlan) -> Report:
    if isinstance(plan, ShrinkPlan):
        return shrinking_report(plan)
    rows = {}
    for name, target in plan.targets.items():
        share = plan.expected_sparsity(target)
        removed = None if share is None else round(share * target.info.size)
        rows[name] = TensorReport.of(target.info, block=target.options.block, removed=removed)
    return build_report(plan, rows, dry_run=True)


def final_report(plan: Plan, rows: Mapping[str, TensorReport]) -> Report:
    report = build_report(plan, rows)
    check_removes_something(report)
    return report


def check_removes_something(report: Report) -> None:
    if not report.removed:
        lowest = min((row.threshold or 0 for row in report.tensors if row.block), default=0)
        raise RecipeError(f"the recipe would prune nothing: the lowest block score is {lowest:.3g}")


def build_report(plan: Plan, rows: Mapping[str, TensorReport], dry_run: bool = False) -> Report:
    """Complete the targets' `rows` with those of the other tensors."""
    tensors = []
    for info in plan.tensors:
        if info.name in plan.followers:
            leader = rows[plan.followers[info.name]]
            tensors.append(TensorReport.of(info, block=leader.block, removed=leader.removed))
        elif info.name in plan.skipped:
            tensors.append(TensorReport.of(info, skipped=plan.skipped[info.name]))
        else:
            tensors.append(rows[info.name])
    emptied = [
        f"{name} loses all its weights; skip it in a rule, or give it a smaller block or amount"
        for name in plan.targets
        if rows[name].removed == rows[name].weights
    ]
    return Report(tensors=tuple(tensors), warnings=(*plan.warnings, *emptied), dry_run=dry_run)


def shrinking_report(
    plan: ShrinkPlan, kept: KeptUnits | None = None, reasons: Mapping[str, str] = {}
) -> Report:
    """Report on a cut. Without `kept`, it is a dry run that assumes that the first units stay.

    `reasons` replaces the usual remark on some tensors whose shapes do not change.
    """
    dry_run = kept is None
    if kept is None:
        kept = first_units(plan.widths)
    removed, tensors = removed_indices(kept), []
    for info in plan.tensors:
        if (info.follows or info.name) in plan.dropped_tensors:
            tensors.append(TensorReport.of(info, new_shape=(0,), removed=info.size))
        elif (shape := remaining_shape(info, removed)) != info.shape:
            cut_out = info.size - math.prod(shape)
            tensors.append(TensorReport.of(info, new_shape=shape, removed=cut_out))
        else:
            reason = reasons.get(info.name, "no blocks are removed")
            tensors.append(TensorReport.of(info, skipped=reason))
    groups = tuple(
        GroupReport(
            name=group.name,
            width=group.width,
            kept=None if group in plan.choices else plan.widths.get(group, group.width),
            whole=plan.whole.get(group),
            cuts=tuple(map(str, group.cuts)),
        )
        for group in plan.groups
        if not plan.is_dropped(group)
    )
    return Report(
        tensors=tuple(tensors),
        groups=groups,
        layers=_layer_rows(plan, dry_run),
        warnings=plan.warnings,
        dry_run=dry_run,
    )


def _layer_rows(plan: ShrinkPlan, dry_run: bool) -> tuple[LayerReport, ...]:
    is_open = dry_run and plan.recipe.drop_layers and not plan.dropped
    return tuple(
        LayerReport(
            name=layer.name,
            weights=sum(info.size for info in plan.tensors if info.name in layer.tensors),
            dropped=None if is_open and not layer.obstacle else layer in plan.dropped,
            obstacle=layer.obstacle,
        )
        for layer in plan.layers
    )


def warn_of(report: Report) -> Report:
    """Raise the report's warnings at the line that called the entry point."""
    for message in report.warnings:
        warnings.warn(message, PruningWarning, stacklevel=3)
    return report
