"""The widths that `shrink: auto` can choose, with what each saves and what it costs.

A group is a set of channels, neurons or heads, and its width is how many of those units stay. It is
open if no rule fixes its width. Groups are tied if the output's format needs them equally wide. A
saving is a count of weights or multiplications, and a cost is the estimated squared error in the
model's output. A step of the search stands for one width in every open group.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from pruner.masks.units import unit_magnitudes, zero_indices
from pruner.methods import depth, shrinking
from pruner.methods.calibration.readers import Costs, readers_of
from pruner.methods.context import CalibrationContext
from pruner.methods.edits import Edits
from pruner.methods.multiplications import multiplications_per_weight
from pruner.methods.outcome import Outcome
from pruner.methods.reach import constant_kernels, unreached_kernels
from pruner.methods.search.greedy_path import CostCurve, GreedyPath
from pruner.methods.search.scales import LayerEstimate, Weights, cost_scales
from pruner.methods.search.space import NO_EFFECT, NOT_WORTH_IT
from pruner.methods.validation import ValidationSet
from pruner.recipes.recipe import Recipe
from pruner.recipes.shrinking import ShrinkPlan
from pruner.weights.groups import Group, KeptUnits, first_units, removed_indices
from pruner.weights.residual_layers import ResidualLayer

_LIGHT_DAMPING = 0.01
"""The damping counts as a cost too, and more of it would hide that some units are redundant."""


class WidthEstimates:
    """What each unit of the dense model costs and saves. A search's spaces all share it."""

    def __init__(
        self,
        context: CalibrationContext[ShrinkPlan],
        shrink: depth.Shrink,
        validation: ValidationSet,
    ) -> None:
        self.context, self.shrink, self.validation = context, shrink, validation
        self.refits_later_layers: bool | None = None
        """Whether that helps after dropping layers. The first such candidate decides it for all."""

    @cached_property
    def unreached(self) -> set[Group]:
        """The open groups that the samples say nothing about. Cutting them only seems free."""
        context, readers = self.context, readers_of(self.context.plan.choices)
        names = unreached_kernels(context.model, readers, context.batches)
        reached = {group for name in readers if name not in names for group, _ in readers[name]}
        producers = {g: {cut.tensor for cut in g.cuts_that("produces")} for g in reached}
        constant = constant_kernels(
            context.model, set().union(*producers.values()), context.batches
        )
        varying = {group for group in reached if producers[group].difference(constant)}
        return context.plan.choices.keys() - varying

    @cached_property
    def costs(self) -> Costs:
        """What removing each unit does to the model's output. Groups with no effect are absent."""
        plan = self.context.plan
        groups = [group for group in (*plan.widths, *plan.choices) if group not in self.unreached]
        costs, estimates = [], []
        for reader in shrinking.dense_readers(self.context, groups):
            costs.append(reader.costs(noise=_LIGHT_DAMPING))
            halves = _better_halves(costs[-1])
            nothing = {group: np.zeros(group.width, bool) for group in halves}
            halved = partial(self._silenced, halves, only=reader.name)
            trial_costs = [reader.cost_without_refit(kept) for kept in (halves, nothing)]
            estimates.append(LayerEstimate(reader.is_weighted, halved, *trial_costs))
        calibrated = {group for reader_costs in costs for group in reader_costs}
        for group in (group for group in groups if group not in calibrated):
            squares = unit_magnitudes(group, self.context.read).numpy().astype(np.float64) ** 2
            costs.append({group: squares})
            halves = _better_halves(costs[-1])
            trial_costs = [squares[~halves[group]].sum(), squares.sum()]
            estimates.append(LayerEstimate(False, partial(self._silenced, halves), *trial_costs))
        scales = cost_scales(dict(enumerate(estimates)), self.context, self.validation)
        return shrinking.total_costs(
            {group: units * scales[index] for group, units in reader_costs.items()}
            for index, reader_costs in enumerate(costs)
            if scales[index]
        )

    def saving_per_unit(self, group: Group, gone: frozenset[str]) -> float:
        """Return multiplications for a goal of speed, or else weights, except those `gone`."""
        cuts = [cut for cut in group.cuts if cut.tensor not in gone]
        rows = self._rows_by_kernel
        # Norms, biases and depthwise kernels run about as often as the layer that feeds them.
        usual = max(rows.get(cut.tensor, 1) for cut in cuts)
        return (
            sum(
                self._sizes[cut.tensor]
                * float(np.mean(cut.owners >= 0))
                * rows.get(cut.tensor, usual)
                for cut in cuts
            )
            / group.width
        )

    @cached_property
    def _sizes(self) -> dict[str, int]:
        return {info.name: info.size for info in self.context.plan.tensors}

    @cached_property
    def _rows_by_kernel(self) -> dict[str, int]:
        plan = self.context.plan
        if not (plan.recipe.goal and plan.recipe.goal.speedup):
            return {}
        cut = {cut.tensor for group in plan.choices for cut in group.cuts}
        kernels = [info.name for info in plan.tensors if info.role == "kernel" and info.name in cut]
        return multiplications_per_weight(self.context.model, kernels, self.context.batches)

    def _silenced(self, kept: KeptUnits, only: str | None = None) -> Weights:
        reads = [cut.tensor for group in kept for cut in group.cuts_that("reads")]
        removed = removed_indices(kept, ["reads"])
        return {
            name: zero_indices(self.context.tensor(name), removed.get(name, {}))
            for name in ([only] if only else reads)
        }


class WidthSpace:
    """The `SearchSpace` of a plan's open groups, once the layers `dropped` are gone."""

    def __init__(self, estimates: WidthEstimates, dropped: Sequence[ResidualLayer]) -> None:
        self._estimates, self._context = estimates, estimates.context
        self._plan = self._context.plan.dropping(dropped)
        tied_sets = self._plan.tied(self._plan.choices)
        self._open = [tied for tied in tied_sets if estimates.unreached.isdisjoint(tied)]

    @cached_property
    def path(self) -> GreedyPath:
        return GreedyPath([self._curve(tied) for tied in self._measured])

    def uncalibrated(self, step: int | None) -> Outcome:
        """Keep each group's first units, at the widths of a step or for None at the narrowest."""
        narrowest = {group: self._plan.choices[group][-1] for tied in self._open for group in tied}
        plan = self._plan_with(narrowest if step is None else self._widths(step))
        edits = Edits(kept_units=first_units(plan.widths), dropped=plan.dropped)
        return Outcome(replace(self._context, plan=plan), edits)

    def calibrated(self, step: int) -> Outcome:
        """Choose the units and refit the layers that read them, at the widths of a step."""
        estimates, shrink = self._estimates, self._estimates.shrink
        if shrink is shrinking.by_reconstruction and len(self._open) > 1:
            shrink = partial(shrinking.by_reconstruction, costs=estimates.costs)
        context = replace(self._context, plan=self._plan_with(self._widths(step)))
        outcome = depth.shrink_with_best_refit(context, shrink, estimates.validation)
        if isinstance(outcome.context.plan, ShrinkPlan):
            estimates.refits_later_layers = outcome.context.plan.refits_later_layers
        return outcome

    def rules(self, step: int) -> list[dict[str, Any]]:
        """Return a recipe's `rules` that give the widths of a step without a search."""
        recipe, widths = self._plan.recipe, self._plan.widths | self._widths(step)
        if recipe.shrink != "auto":
            return []
        rules = [rule.model_dump(mode="json", exclude_defaults=True) for rule in recipe.rules]
        rules = [rule for rule in rules if rule.get("skip")]
        for tied in self._plan.tied(widths):
            names = [group.cuts_that("produces")[0].tensor for group in tied]
            share = round(1 - widths[tied[0]] / tied[0].width, 6)
            rule = recipe.rule_for(names[0])
            multiple = (rule and rule.multiple) or recipe.multiple
            rules.append(
                {"match": names if len(names) > 1 else names[0], "shrink": share}
                | ({} if multiple == Recipe().multiple else {"multiple": multiple})
            )
        return rules

    @cached_property
    def _measured(self) -> list[list[Group]]:
        """The open sets of tied groups whose costs are known. A single one needs no costs."""
        if len(self._open) <= 1:
            return self._open
        return [tied for tied in self._open if self._estimates.costs.keys() >= set(tied)]

    def _curve(self, tied: Sequence[Group]) -> CostCurve:
        removed = tied[0].width - np.array(self._plan.choices[tied[0]])
        if len(self._open) == 1:
            return CostCurve(removed.astype(np.float64), removed.astype(np.float64))
        gone, costs = self._plan.dropped_tensors, self._estimates.costs
        saving = sum(self._estimates.saving_per_unit(group, gone) for group in tied)
        totals = np.sum([np.cumsum([0, *np.sort(costs[group])]) for group in tied], axis=0)
        return CostCurve(removed * saving, totals[removed])

    def _widths(self, step: int) -> dict[Group, int]:
        return {
            group: self._plan.choices[group][amount]
            for tied, amount in zip(self._measured, self.path.amounts(step), strict=True)
            for group in tied
            if amount
        }

    def _plan_with(self, widths: Mapping[Group, int]) -> ShrinkPlan:
        spared = [group for group in self._plan.choices if group not in widths]
        has_costs = any(group in tied for tied in self._open for group in spared)
        measured = {group for tied in self._measured for group in tied} if has_costs else set()
        reasons = {group: NOT_WORTH_IT if group in measured else NO_EFFECT for group in spared}
        return replace(
            self._plan,
            widths={**self._plan.widths, **widths},
            whole=self._plan.whole | reasons,
            choices={},
            refits_later_layers=self._estimates.refits_later_layers,
        )


def _better_halves(costs: Mapping[Group, Iterable[float]]) -> KeptUnits:
    return {
        group: shrinking.best_units(costs[group], math.ceil(group.width / 2)) for group in costs
    }
