"""The steps at which masks are updated, and the sparsity at each.

A step is the number of batches trained so far: an int, or an int64 tensor in a graph.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import tensorflow as tf

from pruner.errors import PrunerError
from pruner.masks.selection import as_float64
from pruner.recipes.recipe import Recipe
from pruner.recipes.schedule import LAST_STEP, USUAL_FREQUENCY, Schedule

Ramp = Callable[[Any], Any]
"""A user's function from the step to the share, from 0 to 1, of the final sparsity."""

ONE_SHOT = Schedule(end_step=0)

_FEWEST_FITTED_UPDATES = 20
_RESOLUTION = 2.0**40


@dataclass(frozen=True)
class ResolvedSchedule:
    """A schedule whose first step, last step and frequency are all known."""

    options: Schedule
    begin: int
    end: int
    frequency: int
    ramp: Ramp | None = None

    @classmethod
    def of(cls, schedule: Schedule, ramp: Ramp | None, run: range | None = None) -> Self:
        """Fit a schedule that has no `end_step` to the steps of the `run`."""
        begin, end = schedule.begin_step or 0, schedule.end_step
        frequency = schedule.frequency or USUAL_FREQUENCY
        if end is None and run is not None:
            if ramp is None and schedule.begin_step is None:
                begin = run.start + len(run) // 10
            steps_left = max(0, run.stop - begin)
            end = begin + (steps_left if ramp else steps_left * 2 // 3)
            if schedule.frequency is None:
                frequency = max(1, min(frequency, (end - begin) // _FEWEST_FITTED_UPDATES))
        if end is None and ramp is None:
            raise PrunerError(
                "the length of the run is unknown, so no ramp can be fitted to it: give the recipe "
                "a schedule with an end_step, such as {begin_step: 0, end_step: 2000}"
            )
        return cls(schedule, begin, LAST_STEP if end is None else end, frequency, ramp)

    def is_update(self, step: Any) -> Any:
        at_interval = (step - self.begin) % self.frequency == 0
        return ((step >= self.begin) & (step < self.end) & at_interval) | (step == self.end)

    def last_update(self, step: int) -> int:
        """The latest update at or before `step`, or -1."""
        if step < self.begin:
            return -1
        return self.end if step >= self.end else step - (step - self.begin) % self.frequency

    def sparsity_at(self, step: Any) -> Callable[[float], tf.Tensor]:
        """Return the function from a tensor's final sparsity to its sparsity at `step`."""
        if self.ramp:
            share = _call_ramp(self.ramp, step)
            return lambda final: final * share
        remaining = as_float64(self.end - step) / max(1, self.end - self.begin)
        remaining **= self.options.power

        @functools.cache  # Most tensors share one final sparsity.
        def sparsity(final: float) -> tf.Tensor:
            initial = min(final, self.options.initial_sparsity)
            # XLA's last bit can differ, which could tip the rounding to whole blocks.
            shortfall = tf.round((final - initial) * remaining * _RESOLUTION) / _RESOLUTION
            return tf.maximum(final - shortfall, initial)

        return sparsity

    def decay_at(self, step: Any) -> tf.Tensor:
        return tf.cast(step < self.end, tf.float64) * self.options.threshold_decay


def schedule_of(recipe: Recipe, ramp: Ramp | None) -> Schedule:
    """Return the recipe's schedule. A recipe that only holds zeros needs just one update."""
    if ramp is not None and not callable(ramp):
        raise TypeError(f"ramp must be a function of the step, got {type(ramp).__name__}")
    if not (recipe.amount or any(rule.amount for rule in recipe.rules)):
        return ONE_SHOT
    return recipe.schedule or Schedule()


def _call_ramp(ramp: Ramp, step: Any) -> tf.Tensor:
    if not tf.executing_eagerly():
        # Through tf.function, so that AutoGraph converts the user's `if`, `min` and `max`.
        return tf.clip_by_value(tf.function(lambda at: as_float64(ramp(at)))(step), 0, 1)
    share = as_float64(ramp(step))
    if not 0 <= share <= 1:
        raise PrunerError(f"ramp({step}) must be between 0 and 1, got {float(share):g}")
    return share
