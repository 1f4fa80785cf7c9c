"""Finds a learning rate, trains the pruned model with it, and keeps the best weights seen.

A learning rate here is relative: each tensor's steps are that share of its root mean square.
"""

import math
from collections.abc import Iterator, Mapping
from contextlib import closing
from dataclasses import replace
from time import monotonic
from typing import Any

import numpy as np
import tensorflow as tf

from pruner.data.disk_list import DiskList
from pruner.methods.calibration.dtypes import narrowed
from pruner.methods.context import CalibrationContext
from pruner.methods.edits import Edits
from pruner.methods.outcome import Outcome
from pruner.methods.recovery.batches import TrainingBatches
from pruner.methods.recovery.distillation import Distillation
from pruner.models.protocol import Student, as_trainable
from pruner.recipes.goals import Recover
from pruner.recipes.plan import BasePlan
from pruner.reporting.progress import Progress
from pruner.weights.groups import removed_indices
from pruner.weights.tensors import FLOAT_TYPES

_FIRST_RATE, _RATE_FACTOR, _MOST_TRIALS = 2e-3, 3, 4
_TRIAL_STEPS = range(8, 200)
_TRIAL_TOLERANCE = 1.15
_TRIALS_SHARE = 0.35  # of the recipe's `minutes`
_VALIDATIONS = 4  # in the course of the full run
_WARM_UP = 0.1  # of a run's steps


def recover(
    context: CalibrationContext[BasePlan], outcome: Outcome, settings: Recover, validation: DiskList
) -> Outcome:
    """Return `outcome` with trained weights, if they are nearer the dense model on `validation`."""
    budget, teacher = _TimeBudget(settings), as_trainable(context.model)
    student = as_trainable(outcome.applied_to(teacher)).student(_names_to_train(context.plan))
    dtypes = {info.name: info.dtype for info in context.plan.tensors}
    stored = {name: tf.as_dtype(dtypes[name]) for name in student.weights}
    batches = TrainingBatches(context.batches, teacher.input_spec.batch_size)
    with closing(Distillation(teacher, student, validation)) as distillation:
        trainer = _Trainer(distillation, student, stored, batches, budget, context.progress)
        trainer.train(settings.epochs)
    if trainer.best_weights is None:
        return outcome.noting(remarks=["Recovery found no better weights, so it changed none"])
    removed = removed_indices(outcome.edits.kept_units)
    values = {
        name: _at_full_size(weights, context.tensor(name), removed.get(name, {}))
        for name, weights in trainer.best_weights.items()
    }
    remark = (
        f"Recovery took the outputs' divergence from {trainer.first_loss:.3g} to "
        f"{trainer.best_loss:.3g}, with steps of {100 * trainer.best_rate:.2g}% of each "
        "tensor's size"
    )
    return replace(outcome, edits=outcome.edits.then(Edits(values=values))).noting(remarks=[remark])


class _TimeBudget:
    def __init__(self, settings: Recover) -> None:
        self._started, self._seconds = monotonic(), 60 * (settings.minutes or math.inf)

    def used(self) -> float:
        """Return the share of the allowed time that has passed."""
        return (monotonic() - self._started) / self._seconds


class _Trainer:
    """Makes training runs, each from the student's first weights, and remembers the best result.

    The loss that it compares is the divergence from the teacher on the validation samples.
    """

    def __init__(
        self,
        distillation: Distillation,
        student: Student,
        stored: Mapping[str, tf.DType],
        batches: TrainingBatches,
        budget: _TimeBudget,
        progress: Progress,
    ) -> None:
        self._distillation, self._weights, self._stored = distillation, student.weights, stored
        self._batches, self._budget, self._progress = batches, budget, progress
        self._first_weights = self._as_stored()
        before = budget.used()
        self.first_loss = self.best_loss = distillation.validation_loss()
        self._validation_time = budget.used() - before
        self.best_rate = 0.0
        self.best_weights: dict[str, tf.Tensor] | None = None

    def train(self, epochs: int) -> None:
        """Make the full run. If it gains nothing, repeat it once with a far smaller rate."""
        steps = epochs * len(self._batches)
        rate = self._find_rate(int(np.clip(steps // 12, _TRIAL_STEPS.start, _TRIAL_STEPS.stop)))
        for attempt in (rate, rate / _RATE_FACTOR**2):
            self._progress.begin("Recovering")
            before = self.best_loss
            self._run(attempt, steps, until=1, validations=_VALIDATIONS)
            if self.best_loss < before:
                break

    def _find_rate(self, steps: int) -> float:
        """Try several rates in short runs. Return the largest whose loss is within 15% of the best.

        The best rate for a short run is too small for a long one, which has time to settle.
        """
        rate, largest_good, has_overshot = _FIRST_RATE, None, False
        for number in range(1, _MOST_TRIALS + 1):
            if (used := self._budget.used()) >= _TRIALS_SHARE:
                break
            self._progress.begin(f"Trying learning rate {number}")
            loss = self._run(rate, steps, used + _TRIALS_SHARE / 3, validations=1)
            if loss <= _TRIAL_TOLERANCE * self.best_loss:
                largest_good, rate = rate, rate * _RATE_FACTOR
            else:
                has_overshot, rate = True, rate / _RATE_FACTOR
            if largest_good and has_overshot:
                break
        return largest_good or rate

    def _run(self, rate: float, steps: int, until: float, validations: int) -> float:
        """Train for `steps`, or until the share `until` of the time is used. Return the last loss.

        The rate warms up linearly, and then falls linearly to zero.
        """
        self._assign(self._first_weights)
        began, done, validated, loss = self._budget.used(), 0.0, 0, math.inf
        allowed = until - self._validation_time - began

        def rates() -> Iterator[float]:
            while done < 1 and allowed > 0:
                yield rate * min((done + 1 / steps) / _WARM_UP, 1 - done)

        for step, _ in enumerate(self._distillation.steps(self._batches, rates()), start=1):
            # Measured by the clock too, so that the rate has fallen by the time that it runs out.
            spent = (self._budget.used() - began) / allowed
            done = max(step / steps, spent * (step + 1) / step)
            self._progress.update(min(round(done * steps), steps), steps)
            if int(done * validations) > validated:
                validated, loss = int(done * validations), self._validate(rate)
        return loss

    def _validate(self, rate: float) -> float:
        """Measure the weights as they would be stored, since half precision makes them coarser."""
        exact = {n: w.read_value() for n, w in self._weights.items() if w.dtype != self._stored[n]}
        rounded = self._as_stored()
        self._assign({name: rounded[name] for name in exact})
        loss = self._distillation.validation_loss()
        self._assign(exact)
        if loss < self.best_loss:
            self.best_loss, self.best_weights, self.best_rate = loss, rounded, rate
        return loss

    def _as_stored(self) -> dict[str, tf.Tensor]:
        return {n: narrowed(w.read_value(), self._stored[n]) for n, w in self._weights.items()}

    def _assign(self, values: Mapping[str, tf.Tensor]) -> None:
        for name, tensor in values.items():
            self._weights[name].assign(tf.cast(tensor, tf.float32))


def _names_to_train(plan: BasePlan) -> list[str]:
    """Leave out embeddings, as the samples touch few of their rows, and whatever a rule skips."""
    return [
        info.name
        for info in plan.tensors
        if info.role in ("kernel", "depthwise", "bias", "norm")
        and info.dtype in FLOAT_TYPES
        and not (info.follows or plan.recipe.skips(info.name))
    ]


def _at_full_size(values: tf.Tensor, like: tf.Tensor, removed: Mapping[int, Any]) -> tf.Tensor:
    """Widen a cut weight to the shape of `like`, with zeros at each axis's `removed` indices."""
    if not removed:
        return values
    full = np.zeros(like.shape, like.dtype.as_numpy_dtype)
    kept = [
        np.delete(np.arange(size), removed.get(axis, [])) for axis, size in enumerate(like.shape)
    ]
    full[np.ix_(*kept)] = values.numpy()
    return tf.convert_to_tensor(full)
