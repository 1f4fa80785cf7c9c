"""The widths that `shrink: auto` can choose, with what each saves in time and costs in quality."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from pruner.evaluation import timing
from pruner.masks.units import unit_magnitudes, zero_indices
from pruner.methods import shrinking
from pruner.methods.calibration.readers import Costs
from pruner.methods.context import CalibrationContext
from pruner.methods.outcome import Outcome
from pruner.methods.search.greedy_path import Dial, Ladder
from pruner.methods.search.validation import Probe
from pruner.models.protocol import Model, Shrinkable
from pruner.recipes.recipe import Recipe
from pruner.recipes.shrinking import ShrinkPlan, tied_groups
from pruner.weights.groups import Group, removed_indices

_MOST_TIMED = 12
"""With more groups than this, neighbours are timed together: one alone would be lost in noise."""
_LEAST_SAVING = 0.1  # of a group's fair share; a timing can come out at or below zero


class Widths:
    """The open widths of a plan. Groups that share a setting have one dial."""

    def __init__(
        self,
        context: CalibrationContext[Any],
        prune: Callable[[CalibrationContext[Any]], Outcome],
        probe: Probe,
    ) -> None:
        assert isinstance(context.plan, ShrinkPlan)
        assert isinstance(context.model, Shrinkable)
        self._context, self._plan, self._model = context, context.plan, context.model
        self._prune, self._probe = prune, probe
        self._tied = tied_groups(list(context.plan.choices))
        self._choices = [np.array(context.plan.choices[tied[0]]) for tied in self._tied]

    @property
    def has_one_dial(self) -> bool:
        return len(self._tied) == 1

    def even_ladder(self) -> Ladder:
        """The same share from every group."""
        removed = [choices[0] - choices for choices in self._choices]
        savings = [
            own * self._weights_a_unit(tied) for own, tied in zip(removed, self._tied, strict=True)
        ]
        return Ladder(
            [
                Dial(saved, np.cumsum(np.diff(saved, prepend=0) * own / choices[0]))
                for saved, own, choices in zip(savings, removed, self._choices, strict=True)
            ]
        )

    def best_ladder(self, timed: bool) -> Ladder:
        """The least harm for each saving, in time or else in weights."""
        if self.has_one_dial:
            return self.even_ladder()
        per_unit = self._seconds_a_unit() if timed else map(self._weights_a_unit, self._tied)
        dials = []
        for tied, choices, saving in zip(self._tied, self._choices, per_unit, strict=True):
            damages = sum(np.cumsum([0, *np.sort(self._costs[group])]) for group in tied)
            removed = choices[0] - choices
            dials.append(Dial(removed * saving, np.asarray(damages)[removed]))
        return Ladder(dials)

    def outcome(self, settings: Sequence[int]) -> Outcome:
        widths = self._widths(settings)
        spared = {
            group: "not worth its cost" for group in self._plan.choices if group not in widths
        }
        plan = replace(self._plan, widths=widths, whole=self._plan.whole | spared, choices={})
        context = replace(self._context, plan=plan)
        if self._prune is shrinking.by_reconstruction and "_costs" in vars(self):
            return shrinking.by_reconstruction(context, self._costs)
        return self._prune(context)

    def rules(self, settings: Sequence[int]) -> list[dict[str, Any]]:
        rules = [
            rule.model_dump(mode="json", exclude_defaults=True)
            for rule in self._plan.recipe.rules
            if rule.skip
        ]
        widths = self._widths(settings)
        for tied in tied_groups(list(widths)):
            names = [group.cuts_that("produces")[0].tensor for group in tied]
            share = round(1 - widths[tied[0]] / tied[0].width, 6)
            own = self._plan.recipe.rule_for(names[0])
            step = (own and own.multiple) or self._plan.recipe.multiple
            multiple = {} if step == Recipe().multiple else {"multiple": step}
            rules.append(
                {"match": names if len(names) > 1 else names[0], "shrink": share, **multiple}
            )
        return rules

    def shaped(self, settings: Sequence[int]) -> Model:
        """A model of these widths that is good only for timing."""
        return self._cut_to(self._widths(settings))

    def _widths(self, settings: Sequence[int]) -> dict[Group, int]:
        chosen = zip(self._tied, self._choices, settings, strict=True)
        return self._plan.widths | {
            group: int(choices[at]) for tied, choices, at in chosen if at for group in tied
        }

    def _cut_to(self, widths: Mapping[Group, int]) -> Model:
        return self._model.cut({g: np.arange(g.width) < width for g, width in widths.items()})

    def _weights_a_unit(self, tied: Sequence[Group]) -> float:
        sizes = {info.name: info.size for info in self._plan.tensors}
        return sum(
            sizes[cut.tensor] * float(np.mean(cut.owners >= 0)) / group.width
            for group in tied
            for cut in group.cuts
        )

    def _seconds_a_unit(self) -> list[float]:
        """Time the model with a few neighbouring groups at a time cut to about a quarter."""
        self._context.progress.begin("Timing widths")
        quarters = [int(choices[math.ceil(0.75 * (len(choices) - 1))]) for choices in self._choices]
        bins = np.array_split(range(len(self._tied)), min(len(self._tied), _MOST_TIMED))
        models = [
            self._cut_to({group: quarters[at] for at in dials for group in self._tied[at]})
            for dials in bins
        ]
        dense, *times = timing.time_in_turns([self._model, *models], self._context.batches, 30)
        seconds = []
        for dials, time in zip(bins, times, strict=True):
            saved = max(dense - time, _LEAST_SAVING * dense / len(bins))
            sizes = [self._weights_a_unit(self._tied[at]) for at in dials]
            removed = [self._choices[at][0] - quarters[at] for at in dials]
            seconds += [saved * size / np.dot(sizes, removed) for size in sizes]
        return seconds

    @cached_property
    def _costs(self) -> Costs:
        """What removing each unit does to the model's outputs.

        A reader's own error counts by the harm that it does when half of its units are gone.
        """
        context, each_readers = self._context, []
        groups = [*self._plan.widths, *self._plan.choices]
        for reader in shrinking.dense_readers(context, groups):
            costs = reader.costs()
            kept = {group: _better_half(own) for group, own in costs.items()}
            harm = self._probe.harm_with(reader.refit(kept)[0])
            error = sum(own[~kept[group]].sum() for group, own in costs.items())
            each_readers.append({group: own * harm / (error or 1) for group, own in costs.items()})
        total = shrinking.total_costs(each_readers)
        return total | {group: self._blind_costs(group) for group in groups if group not in total}

    def _blind_costs(self, group: Group) -> Any:
        squares = unit_magnitudes(group, self._context.read).numpy() ** 2
        kept = _better_half(squares)
        removed = removed_indices({group: kept}, ["reads"])
        silenced = {
            name: zero_indices(self._context.tensor(name), at) for name, at in removed.items()
        }
        return squares * self._probe.harm_with(silenced) / (squares[~kept].sum() or 1)


def _better_half(scores: Any) -> Any:
    return shrinking.best_units(scores, math.ceil(len(scores) / 2))
