"""Masks that silence whole units, so that `shrink_model` can cut them out afterwards."""

import functools
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import tensorflow as tf

from pruner.masks import lowest_kept
from pruner.masks.selection import as_float64
from pruner.masks.units import select_units, unit_magnitudes, units_in_use
from pruner.recipes.shrinking import ShrinkPlan
from pruner.reporting.build import shrinking_report
from pruner.reporting.report import Report
from pruner.training.masking import Masking
from pruner.training.schedule import ResolvedSchedule
from pruner.training.variables import PlannedVariables, masked_cuts
from pruner.weights.groups import Group

PerUnit = Mapping[Group, tf.Tensor]


class UnitMasking(Masking):
    def __init__(
        self, planned: PlannedVariables, plan: ShrinkPlan, schedule: ResolvedSchedule
    ) -> None:
        self._plan, self._widths = plan, plan.widths
        super().__init__(planned, schedule, thresholded=(group.name for group in self._widths))

    def update(self, step: Any, already_masked: bool = False) -> None:
        with self.planned.on_device():
            scores = self._scores(already_masked)
            self._keep(self._select(scores, step), scores)

    def restore(self, update: int) -> bool:
        scores = self._scores(already_masked=True)
        kept = self._select(scores, update)
        if any(np.any(scores[group][~units]) for group, units in kept.items()):
            return False
        masks = self._masks_of(kept)
        if not any(np.any(masks[name] & ~mask) for name, mask in self.current_masks().items()):
            self._stop_holding_zeros()
        self._keep(kept, scores)
        return True

    def _scores(self, already_masked: bool) -> PerUnit:
        read = functools.cache(lambda name: self._scored_weights(name, already_masked))
        return {group: unit_magnitudes(group, read) for group in self._widths}

    def _select(self, scores: PerUnit, step: Any) -> PerUnit:
        share_at_step = self.schedule.sparsity_at(step)
        kept = {}
        for group, final_width in self._widths.items():
            removed = tf.round(group.width * share_at_step(1 - final_width / group.width))
            kept[group] = select_units(scores[group], group.width - removed)
        return kept

    def _keep(self, kept: PerUnit, scores: PerUnit) -> None:
        for name, mask in self._masks_of(kept).items():
            self._set_mask(name, mask)
        for group, units in kept.items():
            self.thresholds[group.name].assign(as_float64(lowest_kept(scores[group], units)))

    def _masks_of(self, kept: PerUnit) -> dict[str, tf.Tensor]:
        """Return each kernel's mask, which joins the kept units of all the groups that cut it."""
        flags = dict.fromkeys(self.masks, tf.constant(True))
        for group, units in kept.items():
            # An index that is not the group's has the owner -1, and so takes the first flag.
            padded = tf.concat([[True], units], axis=0)
            for cut in masked_cuts(group):
                along_axis = [1] * len(self.masks[cut.tensor].shape)
                along_axis[cut.axis] = -1
                flags[cut.tensor] &= tf.gather(padded, cut.owners.reshape(along_axis) + 1)
        return {name: tf.broadcast_to(flags[name], mask.shape) for name, mask in self.masks.items()}

    def report(self, *warnings: str) -> Report:
        """Describe the model that `shrink_model` would make from the present masks."""
        flags = {name: tf.cast(mask, tf.float32) for name, mask in self.current_masks().items()}
        kept = {group: units_in_use(group, flags.__getitem__).numpy() for group in self._widths}
        widths = {group: int(units.sum()) for group, units in kept.items()}
        plan = replace(self._plan, widths=widths, warnings=(*self._plan.warnings, *warnings))
        return shrinking_report(plan, kept)
