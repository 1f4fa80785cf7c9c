"""The masks of a training run: how they are chosen, applied and reported."""

from dataclasses import replace
from typing import Any

import numpy as np
import tensorflow as tf

from pruner.masks import (
    allocate,
    expand_blocks,
    lowest_kept,
    score_blocks,
    select_blocks,
    survey_of,
    threshold_of,
)
from pruner.masks.arrays import on_host
from pruner.masks.selection import as_float64
from pruner.recipes.options import MaskOptions
from pruner.reporting.build import build_report, describe
from pruner.reporting.report import Report, TensorReport
from pruner.training.inheriting import came_in_pruned
from pruner.training.timetable import Timetable
from pruner.training.variables import PlannedVariables

_BY_THRESHOLD = MaskOptions(threshold=0)


class Masking:
    """Holds a mask for each target, in variables outside the model.

    `update` and `apply` also run in a graph, under XLA and in each replica of a strategy.
    """

    def __init__(self, planned: PlannedVariables, timetable: Timetable) -> None:
        self.planned, self.timetable = planned, timetable
        self.targets = planned.plan.targets
        with planned.strategy.scope():
            self.masks = {
                name: tf.Variable(tf.ones(target.info.shape, tf.bool), trainable=False)
                for name, target in self.targets.items()
            }
            self.thresholds = {
                name: tf.Variable(0, dtype=tf.float64, trainable=False) for name in self.targets
            }
            self.holds_zeros = tf.Variable(False, trainable=False)
            """The model came in pruned, so no update may bring a weight back."""
        self.reset()

    def reset(self) -> None:
        """Remove just the zeros of an earlier pruning."""
        keep_zeros, held = self.planned.plan.recipe.keep_zeros, False
        for name, variable in self.planned.by_name.items():
            weights = self.weights(name)
            pruned = came_in_pruned(variable, on_host(weights), keep_zeros)
            self.masks[name].assign(weights != 0 if pruned else tf.ones(weights.shape, tf.bool))
            self.thresholds[name].assign(0)
            held |= pruned
        self.holds_zeros.assign(held or keep_zeros)

    def update(self, step: Any, already_masked: bool = False) -> None:
        """Choose the masks of the update at `step`. The weights change only in `apply`."""
        scores = {name: self.scores(name, already_masked) for name in self.targets}
        for name, kept in self.select(scores, step).items():
            threshold = self.targets[name].options.threshold
            if threshold is None:
                threshold = lowest_kept(scores[name], kept)
            threshold = as_float64(threshold)
            if self.timetable.schedule.threshold_decay:
                decay = self.timetable.decay_at(step)
                previous = tf.math.multiply_no_nan(self.thresholds[name].read_value(), decay)
                threshold = previous + (1 - decay) * threshold
                kept = tf.where(
                    decay > 0, select_blocks(scores[name], _BY_THRESHOLD, threshold), kept
                )
            self.keep(name, kept, threshold)

    def select(self, scores: dict[str, tf.Tensor], step: Any) -> dict[str, tf.Tensor]:
        """The blocks that the schedule keeps at `step`, before any threshold decay."""
        ramp = self.timetable.sparsity_at(step)
        shares = allocate(self.planned.plan, survey_of(lambda target: scores[target.name]), ramp)
        return {
            name: select_blocks(scores[name], target.options, shares.get(name))
            for name, target in self.targets.items()
        }

    def keep(self, name: str, kept: tf.Tensor, threshold: Any) -> None:
        mask = expand_blocks(kept, self.weights(name), self.targets[name].grid)
        present = self.masks[name]
        present.assign(tf.cond(self.holds_zeros, lambda: mask & present.read_value(), lambda: mask))
        self.thresholds[name].assign(threshold)

    def apply(self, name: str) -> None:
        """Zero the removed weights of a target, and of its moving averages."""
        self.planned.storage(name).assign(self.masked(name, self.weights(name)))
        self.apply_to_averages(name)

    def apply_to_averages(self, name: str) -> None:
        for average in self.planned.averages(name):
            average.assign(self.masked(name, average.read_value()))

    def apply_all(self) -> None:
        for name in self.targets:
            self.apply(name)

    def masked(self, name: str, values: tf.Tensor) -> tf.Tensor:
        return tf.where(self.masks[name].read_value(), values, tf.zeros([], values.dtype))

    def weights(self, name: str) -> tf.Tensor:
        return self.planned.storage(name).read_value()

    def scores(self, name: str, already_masked: bool = False) -> tf.Tensor:
        """Score the masked weights, whatever the optimizer has just done to the removed ones."""
        target = self.targets[name]
        weights = self.weights(name) if already_masked else self.masked(name, self.weights(name))
        return score_blocks(weights, target.grid, target.options.pooling, name)

    def current_masks(self) -> dict[str, tf.Tensor]:
        return {name: mask.read_value() for name, mask in self.masks.items()}

    def current_thresholds(self) -> dict[str, float]:
        return {name: float(threshold.numpy()) for name, threshold in self.thresholds.items()}

    def removed(self, name: str) -> int:
        mask = on_host(self.masks[name].read_value())
        return mask.size - int(np.count_nonzero(mask))

    def sparsity(self) -> float:
        selected = sum(target.info.size for target in self.targets.values())
        return sum(map(self.removed, self.targets)) / selected

    def report(self, *warnings: str) -> Report:
        plan = self.planned.plan
        plan = replace(plan, warnings=(*plan.warnings, *warnings))
        return build_report(plan, {name: self._row(name) for name in self.targets})

    def _row(self, name: str) -> TensorReport:
        target = self.targets[name]
        flags = tf.cast(self.masks[name].read_value(), tf.float32)
        kept = score_blocks(flags, target.grid, "max", name) > 0
        threshold = threshold_of(self.scores(name), kept)
        row = describe(target, on_host(kept), threshold=threshold, method="magnitude")
        # The zeros of an earlier pruning may lie inside the blocks that are kept.
        return row.model_copy(update={"removed": self.removed(name)})
