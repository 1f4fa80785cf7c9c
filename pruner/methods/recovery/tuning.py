"""Finds a step size, trains with it, and keeps the best weights that were seen."""

import math
from collections.abc import Iterator, Mapping
from contextlib import closing
from time import monotonic
from typing import Any

import numpy as np
import tensorflow as tf

from pruner.data.disk_list import DiskList
from pruner.methods.calibration.numbers import narrowed
from pruner.methods.context import CalibrationContext
from pruner.methods.outcome import Outcome
from pruner.methods.recovery.distillation import Distillation
from pruner.methods.recovery.lessons import Lessons
from pruner.models.protocol import Student, Trainable
from pruner.recipes.goals import Recover
from pruner.recipes.plan import Plan
from pruner.reporting.progress import Progress
from pruner.weights.groups import removed_indices
from pruner.weights.tensors import FLOAT_TYPES

_FIRST_RATE, _RATE_FACTOR, _MOST_TRIALS = 2e-3, 3, 4
_TRIAL_STEPS = range(8, 200)
_SLACK = 1.15
_TRIALS_SHARE = 0.35  # of `minutes`
_CHECKS = 4
_WARM_UP = 0.1


def recover(context: CalibrationContext, outcome: Outcome, unfitted: DiskList) -> None:
    """Improve the weights of `outcome`, unless that would make it worse on `unfitted`."""
    settings, pruned = context.plan.recipe.recover, outcome.applied_to(context.model)
    assert settings
    assert isinstance(context.model, Trainable)
    assert isinstance(pruned, Trainable)
    clock = _Clock(settings)
    student = pruned.student(_names_to_train(outcome.plan))
    del pruned
    stored = {
        info.name: tf.as_dtype(info.dtype)
        for info in context.plan.tensors
        if info.name in student.weights
    }
    lessons = Lessons(context.batches, context.model.input_spec.batch_size)
    with closing(Distillation(context.model, student, unfitted)) as distillation:
        tuning = _Tuning(distillation, student, stored, lessons, clock, context.progress)
        tuning.train(settings.epochs)
    if tuning.best is None:
        outcome.remarks.append("Recovery found no better weights, so it changed none")
        return
    removed = removed_indices(outcome.kept_units)
    for name, values in tuning.best.items():
        outcome.refitted[name] = _at_full_size(values, context.tensor(name), removed.get(name, {}))
    outcome.remarks.append(
        f"Recovery took the outputs' divergence from {tuning.first:.3g} to {tuning.least:.3g}, "
        f"with steps of {100 * tuning.best_rate:.2g}% of each tensor's size"
    )


class _Clock:
    def __init__(self, settings: Recover) -> None:
        self._started, self._seconds = monotonic(), 60 * (settings.minutes or math.inf)

    def used(self) -> float:
        """The share of the allowed time."""
        return (monotonic() - self._started) / self._seconds


class _Tuning:
    """Every run starts from the weights that the student came with."""

    def __init__(
        self,
        distillation: Distillation,
        student: Student,
        stored: Mapping[str, tf.DType],
        lessons: Lessons,
        clock: _Clock,
        progress: Progress,
    ) -> None:
        self._distillation, self._weights, self._stored = distillation, student.weights, stored
        self._lessons, self._clock, self._progress = lessons, clock, progress
        self._start = self._as_stored()
        before = clock.used()
        self.first = self.least = distillation.divergence()
        self._check_share = clock.used() - before
        self.best_rate = 0.0
        self.best: dict[str, tf.Tensor] | None = None

    def train(self, epochs: int) -> None:
        steps = epochs * len(self._lessons)
        rate = self._find_rate(int(np.clip(steps // 12, _TRIAL_STEPS.start, _TRIAL_STEPS.stop)))
        for attempt in (rate, rate / _RATE_FACTOR**2):
            self._progress.begin("Recovering")
            before = self.least
            self._run(attempt, steps, until=1, checks=_CHECKS)
            if self.least < before:
                break

    def _find_rate(self, steps: int) -> float:
        """The largest rate at which a short run ends about as well as any.

        The best rate for a short run is too small for a long one, which has time to settle.
        """
        rate, sound, too_large = _FIRST_RATE, None, False
        for number in range(1, _MOST_TRIALS + 1):
            if (used := self._clock.used()) >= _TRIALS_SHARE:
                break
            self._progress.begin(f"Trying step size {number}")
            if self._run(rate, steps, used + _TRIALS_SHARE / 3, checks=1) <= _SLACK * self.least:
                sound, rate = rate, rate * _RATE_FACTOR
            else:
                too_large, rate = True, rate / _RATE_FACTOR
            if sound and too_large:
                break
        return sound or rate

    def _run(self, rate: float, steps: int, until: float, checks: int) -> float:
        """Train for `steps`, or `until` that share of the time. Return the last divergence."""
        self._assign(self._start)
        began, done, checked, last = self._clock.used(), 0.0, 0, math.inf
        allowed = until - self._check_share - began

        def rates() -> Iterator[float]:
            while done < 1 and allowed > 0:
                yield rate * min((done + 1 / steps) / _WARM_UP, 1 - done)

        for step, _ in enumerate(self._distillation.steps(self._lessons, rates()), start=1):
            # Measured by the clock too, so that the rate has fallen by the time that it runs out.
            spent = (self._clock.used() - began) / allowed
            done = max(step / steps, spent * (step + 1) / step)
            self._progress.update(min(round(done * steps), steps), steps)
            if int(done * checks) > checked:
                checked, last = int(done * checks), self._check(rate)
        return last

    def _check(self, rate: float) -> float:
        """Judge the weights as they would be stored, which half precision makes coarser."""
        exact = {n: w.read_value() for n, w in self._weights.items() if w.dtype != self._stored[n]}
        rounded = self._as_stored()
        self._assign({name: rounded[name] for name in exact})
        divergence = self._distillation.divergence()
        self._assign(exact)
        if divergence < self.least:
            self.least, self.best, self.best_rate = divergence, rounded, rate
        return divergence

    def _as_stored(self) -> dict[str, tf.Tensor]:
        return {n: narrowed(w.read_value(), self._stored[n]) for n, w in self._weights.items()}

    def _assign(self, values: Mapping[str, tf.Tensor]) -> None:
        for name, own in values.items():
            self._weights[name].assign(tf.cast(own, tf.float32))


def _names_to_train(plan: Plan) -> list[str]:
    """Embeddings are not, as the samples touch few of their rows; nor is what a rule skips."""
    return [
        info.name
        for info in plan.tensors
        if info.role in ("kernel", "depthwise", "bias", "norm")
        and info.dtype in FLOAT_TYPES
        and not (info.follows or getattr(plan.recipe.rule_for(info.name), "skip", False))
    ]


def _at_full_size(values: tf.Tensor, like: tf.Tensor, removed: Mapping[int, Any]) -> tf.Tensor:
    """Put zeros where units were cut out."""
    if not removed:
        return values
    full = np.zeros(like.shape, like.dtype.as_numpy_dtype)
    kept = [
        np.delete(np.arange(size), removed.get(axis, [])) for axis, size in enumerate(like.shape)
    ]
    full[np.ix_(*kept)] = values.numpy()
    return tf.convert_to_tensor(full)
