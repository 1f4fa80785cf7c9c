"""The masks of a training run: how they are held, applied and reported."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from pruner.masks.arrays import count_true, on_host
from pruner.ops.dispatch import tracing_for_xla
from pruner.reporting.report import Report
from pruner.training.schedule import ResolvedSchedule
from pruner.training.variables import PlannedVariables

# A kernel with fewer weights is masked in less time than a branch around the mask would take.
_SMALLEST_SKIPPED = 1 << 15
_MOST_ZEROS_BY_CHANCE = 0.001  # of a kernel; float16 rounds about one weight in a million to zero


class Masking(ABC):
    """Holds a mask for each planned variable, outside the model. A subclass chooses the masks.

    `update` and `apply` also run in a graph, under XLA and in each replica of a strategy.
    """

    def __init__(
        self, planned: PlannedVariables, schedule: ResolvedSchedule, thresholded: Iterable[str]
    ) -> None:
        """`thresholded` names the tensors or groups that each have a threshold."""
        self.planned, self.schedule = planned, schedule
        self.masks: dict[str, tf.Variable] = {}
        with planned.strategy.scope(), planned.on_device():
            for name, variable in planned.by_name.items():
                with planned.on_device(name):
                    self.masks[name] = tf.Variable(
                        tf.ones(variable.shape, tf.bool), trainable=False
                    )
            self.thresholds = {
                name: tf.Variable(0, dtype=tf.float64, trainable=False) for name in thresholded
            }
            self.holds_zeros = tf.Variable(False, trainable=False)
            """The model came in pruned, so no update may bring a weight back."""
            self.is_active = tf.Variable(False, trainable=False)
            """False while every mask is known to keep everything, so that masking is skipped."""
        self.reset()

    def reset(self) -> None:
        """Remove just the zeros of an earlier pruning."""
        keep_zeros, held = self.planned.plan.recipe.keep_zeros, False
        for name, variable in self.planned.by_name.items():
            weights = self.weights(name)
            pruned = _is_already_pruned(variable, on_host(weights), keep_zeros)
            with self.planned.on_device(name):
                self.masks[name].assign(weights != 0 if pruned else tf.ones(weights.shape, tf.bool))
            held |= pruned
        for threshold in self.thresholds.values():
            threshold.assign(0)
        self.holds_zeros.assign(held or keep_zeros)
        self.is_active.assign(held)

    @abstractmethod
    def update(self, step: Any, already_masked: bool = False) -> None:
        """Choose the masks of the update at `step`. The weights change only in `apply`."""

    @abstractmethod
    def restore(self, update: int) -> bool:
        """Read back the masks of an update, if the weights can be from a run that made it.

        This is how a run resumes from Keras's files, which hold no masks.
        """

    def unmask_regrown(self) -> bool:
        """Stop counting removed weights that are no longer zero, and say whether there were any."""
        before = self.sparsity()
        for name, mask in self.masks.items():
            with self.planned.on_device(name):
                mask.assign(mask.read_value() | tf.not_equal(self.weights(name), 0))
        return self.sparsity() < before

    def apply(self, name: str) -> None:
        """Zero the removed weights of a variable, and of its moving averages."""
        with self.planned.on_device(name):
            self.planned.storage(name).assign(self.masked(name, self.weights(name)))
        self.apply_to_averages(name)

    def apply_to_averages(self, name: str) -> None:
        for average in self.planned.averages(name):
            with self.planned.on_device(name):
                average.assign(self.masked(name, average.read_value()))

    def apply_all(self) -> None:
        for name in self.masks:
            self.apply(name)

    def masked(self, name: str, values: tf.Tensor) -> tf.Tensor:
        """Return `values` with zeros where the mask of `name` removes a weight."""

        def with_zeros() -> tf.Tensor:
            return tf.where(self.masks[name].read_value(), values, tf.zeros([], values.dtype))

        with self.planned.on_device(name):
            # XLA fuses the mask into the optimizer's update, which a branch would prevent.
            if math.prod(self.masks[name].shape) < _SMALLEST_SKIPPED or tracing_for_xla():
                return with_zeros()
            return tf.cond(self.is_active, with_zeros, lambda: values)

    def weights(self, name: str) -> tf.Tensor:
        with self.planned.on_device(name):
            return self.planned.storage(name).read_value()

    def mask(self, name: str) -> tf.Tensor:
        with self.planned.on_device(name):
            return self.masks[name].read_value()

    def current_masks(self) -> dict[str, tf.Tensor]:
        return {name: self.mask(name) for name in self.masks}

    def current_thresholds(self) -> dict[str, float]:
        return {name: float(threshold.numpy()) for name, threshold in self.thresholds.items()}

    def removed(self, name: str) -> int:
        return int(math.prod(self.masks[name].shape)) - count_true(self.mask(name))

    def sparsity(self) -> float:
        selected = sum(math.prod(mask.shape) for mask in self.masks.values())
        return sum(map(self.removed, self.masks)) / selected

    def final_warnings(self, step: int) -> Iterator[str]:
        """Say why the model is denser than the recipe asks, if training stops at `step`."""
        schedule, sparsity = self.schedule, self.sparsity()
        reached = f"training reached {sparsity:.1%} sparsity at step {step}"
        update = schedule.last_update(step)
        if schedule.ramp and (update < 0 or schedule.sparsity_at(update)(1.0) < 1):
            yield f"{reached}, before `ramp` gave 1; train for longer, or make it rise sooner"
        elif not schedule.ramp and step < schedule.end:
            yield (
                f"{reached}, before the schedule ends at step {schedule.end}; train for longer "
                "(EarlyStopping has start_from_epoch), or lower the schedule's end_step"
            )
        elif sparsity == 0:
            yield (
                "no weight was removed: a threshold must be above the lowest block score, "
                "and keep_zeros needs a model that is already pruned"
            )

    @abstractmethod
    def report(self, *warnings: str) -> Report:
        """Describe the present masks, with the plan's warnings and then `warnings`."""

    def _scored_weights(self, name: str, already_masked: bool) -> tf.Tensor:
        """Return the weights with the removed ones at zero, even if the optimizer moved them."""
        return self.weights(name) if already_masked else self.masked(name, self.weights(name))

    def _set_mask(self, name: str, mask: tf.Tensor) -> None:
        present = self.masks[name]
        with self.planned.on_device(name):
            present.assign(tf.cond(self.holds_zeros, lambda: mask & self.mask(name), lambda: mask))
        self.is_active.assign(True)

    def _stop_holding_zeros(self) -> None:
        """Let weights return again, once a resumed run has found that it made all the zeros."""
        self.holds_zeros.assign(self.planned.plan.recipe.keep_zeros)


def _is_already_pruned(variable: Any, values: NDArray[Any], keep_zeros: bool) -> bool:
    """Return whether a kernel's zeros come from an earlier pruning, so that training holds them.

    With `keep_zeros` they always do, unless the whole kernel is zero, as some are at the start.
    """
    nonzero = int(np.count_nonzero(values != 0))
    if keep_zeros or nonzero == 0:
        return nonzero > 0
    by_chance = values.size - nonzero <= _MOST_ZEROS_BY_CHANCE * values.size
    is_clipped = isinstance(variable.constraint, keras.constraints.NonNeg)
    is_identity = nonzero <= max(values.shape) and len(np.unique(values[values != 0])) == 1
    return not (by_chance or is_clipped or is_identity)
