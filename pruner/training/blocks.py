"""Masks that remove the lowest blocks, for a sparsity, a threshold or a pattern."""

import math
from dataclasses import replace
from typing import Any

import tensorflow as tf

from pruner.masks import (
    allocate,
    expand_blocks,
    local_mapper,
    lowest_kept,
    score_blocks,
    select_blocks,
    threshold_of,
)
from pruner.masks.arrays import on_host
from pruner.masks.selection import as_float64
from pruner.recipes.options import MaskOptions
from pruner.recipes.plan import Plan
from pruner.reporting.build import build_report, describe
from pruner.reporting.report import Report, TensorReport
from pruner.training.masking import Masking
from pruner.training.schedule import ResolvedSchedule
from pruner.training.variables import PlannedVariables

_BY_THRESHOLD = MaskOptions(threshold=0)


class BlockMasking(Masking):
    def __init__(self, planned: PlannedVariables, plan: Plan, schedule: ResolvedSchedule) -> None:
        self._plan, self._targets = plan, plan.targets
        super().__init__(planned, schedule, thresholded=self._targets)

    def update(self, step: Any, already_masked: bool = False) -> None:
        scores = {name: self._scores(name, already_masked) for name in self._targets}
        for name, kept in self._select(scores, step).items():
            with self.planned.on_device(name):
                self._keep(name, *self._with_threshold(name, scores[name], kept, step))

    def restore(self, update: int) -> bool:
        schedule, budget = self.schedule, self._plan.budget
        scores = {name: self._scores(name, already_masked=True) for name in self._targets}
        decaying = bool(schedule.decay_at(update) > 0)

        kept, missing, surplus = {}, 0, 0
        for name, selected in self._select(scores, update).items():
            target, nonzero = self._targets[name], scores[name] > 0
            # Selecting again tells removed blocks from kept ones that happen to be zero. A budget
            # is met only to the nearest block, and a second selection may round the other way.
            kept[name] = nonzero if target.in_budget else nonzero | selected
            due, found = (target.grid.weights_in(~on_host(k)) for k in (selected, kept[name]))
            surplus += self.removed(name) - due
            if decaying or target.options.threshold is not None:
                due = min(due, 1)  # How many blocks a threshold removed depends on the past.
            missing += due - found if target.in_budget else max(0, due - found)
        rounding = max((math.prod(target.grid.block) for target in budget), default=0)
        if missing > rounding:
            return False
        if surplus <= rounding:
            self._stop_holding_zeros()
        for name, target in self._targets.items():
            threshold = target.options.threshold or lowest_kept(scores[name], kept[name])
            self._keep(name, kept[name], threshold)
        return True

    def _select(self, scores: dict[str, tf.Tensor], step: Any) -> dict[str, tf.Tensor]:
        """The blocks that the schedule keeps at `step`, before any threshold decay."""
        ramp = self.schedule.sparsity_at(step)
        with self.planned.on_device():
            shares = allocate(self._plan, local_mapper(lambda target: scores[target.name]), ramp)
        kept = {}
        for name, target in self._targets.items():
            with self.planned.on_device(name):
                kept[name] = select_blocks(scores[name], target.options, shares.get(name))
        return kept

    def _with_threshold(
        self, name: str, scores: tf.Tensor, kept: tf.Tensor, step: Any
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Return the kept blocks and their threshold, after any threshold decay."""
        fixed = self._targets[name].options.threshold
        threshold = as_float64(lowest_kept(scores, kept) if fixed is None else fixed)
        if self.schedule.options.threshold_decay:
            decay = self.schedule.decay_at(step)
            previous = tf.math.multiply_no_nan(self.thresholds[name].read_value(), decay)
            threshold = previous + (1 - decay) * threshold
            kept = tf.where(decay > 0, select_blocks(scores, _BY_THRESHOLD, threshold), kept)
        return kept, threshold

    def _keep(self, name: str, kept: tf.Tensor, threshold: Any) -> None:
        mask = expand_blocks(kept, self.weights(name), self._targets[name].grid)
        self._set_mask(name, mask)
        self.thresholds[name].assign(as_float64(threshold))

    def _scores(self, name: str, already_masked: bool = False) -> tf.Tensor:
        target = self._targets[name]
        weights = self._scored_weights(name, already_masked)
        with self.planned.on_device(name):
            return score_blocks(weights, target.grid, target.options.pooling, name)

    def report(self, *warnings: str) -> Report:
        plan = replace(self._plan, warnings=(*self._plan.warnings, *warnings))
        return build_report(plan, {name: self._row(name) for name in self._targets})

    def _row(self, name: str) -> TensorReport:
        target = self._targets[name]
        flags = tf.cast(self.masks[name].read_value(), tf.float32)
        kept = score_blocks(flags, target.grid, "max", name) > 0
        threshold = threshold_of(self._scores(name), kept)
        row = describe(target, on_host(kept), threshold=threshold, method="magnitude")
        # The zeros of an earlier pruning may lie inside the blocks that are kept.
        return row.model_copy(update={"removed": self.removed(name)})
