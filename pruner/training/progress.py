"""The progress of one `fit`: where on the schedule it starts and stands, and what to warn of."""

import warnings
from dataclasses import dataclass
from typing import Self

import keras

from pruner._internals import batches_trained
from pruner.errors import PrunerError, PruningWarning
from pruner.reporting.report import Report
from pruner.training.masking import Masking
from pruner.training.schedule import ResolvedSchedule


@dataclass(frozen=True)
class Epochs:
    """The epochs of a `fit`, with the steps in each if Keras knows them."""

    first: int
    stop: int
    steps: int | None

    def steps_from(self, epoch: int) -> range | None:
        return range(epoch * self.steps, self.stop * self.steps) if self.steps else None


class FitProgress:
    def __init__(
        self, model: keras.Model, masking: Masking, epochs: Epochs, previous: Self | None
    ) -> None:
        """`previous` is the last `fit` of the same callback, which this one may continue."""
        self.model, self.masking, self._epochs = model, masking, epochs
        self._warnings: list[str] = []
        self.step = 0
        if not self._continue(previous if previous and previous.model is model else None):
            self._start_afresh()
        self.masking.apply_all()
        self.sparsity = self.masking.sparsity()
        self._warn_if_too_short()

    def advance(self, steps: int) -> None:
        """Count `steps` more, and make the latest update that fell among them."""
        self.step += steps
        update = self.masking.schedule.last_update(self.step)
        if update > self.step - steps:
            self.masking.update(update, already_masked=True)
            self.masking.apply_all()
            self.sparsity = self.masking.sparsity()

    def finish(self) -> None:
        for message in self.masking.final_warnings(self.step):
            self._warn(message)
        self.check_zeros()

    def check_zeros(self) -> None:
        if self.masking.unmask_regrown():
            self._warn(
                "another callback replaced the pruned weights, leaving "
                f"{self.masking.sparsity():.1%} sparsity instead of {self.sparsity:.1%}; if "
                "EarlyStopping restored them, set its start_from_epoch after the schedule's end"
            )

    def report(self) -> Report:
        return self.masking.report(*self._warnings)

    def _continue(self, previous: Self | None) -> bool:
        """Take up the schedule at a later step, if the weights have that step's zeros."""
        masking, new_schedule = self.masking, self.masking.schedule
        if self._epochs.first:
            step = self.step = self._steps_skipped()
        else:
            step = previous.step if previous else batches_trained(self.model.optimizer)
        if previous:
            masking.schedule = previous.masking.schedule
        update = masking.schedule.last_update(step)
        continued = step > 0 and (update < 0 or masking.restore(update))
        if not (self._epochs.first or previous):
            # The optimizer's count may well be from dense training, unless blocks have gone.
            continued &= step >= masking.schedule.begin and masking.sparsity() > 0
        if not continued:
            masking.schedule = new_schedule
            if step > 0:
                masking.reset()
            return False
        self.step = step
        self._continue_decay(previous)
        return True

    def _continue_decay(self, previous: Self | None) -> None:
        schedule = self.masking.schedule
        if not (schedule.options.threshold_decay and schedule.begin <= self.step < schedule.end):
            return
        if previous and previous.step == self.step:
            self.masking.thresholds = previous.masking.thresholds
        else:
            self._warn(
                "Keras's files do not hold the thresholds that threshold_decay averages, so they "
                "start again from the weights; checkpoint a PruningHook to resume exactly"
            )

    def _start_afresh(self) -> None:
        masking, schedule = self.masking, self.masking.schedule
        if not schedule.ramp:
            steps_left = self._epochs.steps_from(self._epochs.first)
            masking.schedule = schedule = ResolvedSchedule.of(schedule.options, None, steps_left)
        update = schedule.last_update(self.step)
        if update >= 0:
            masking.update(update, already_masked=True)
        if update > schedule.begin:
            self._warn(
                f"initial_epoch starts the schedule at step {self.step}, but the weights were not "
                f"pruned that far, so sparsity jumps to {masking.sparsity():.1%}; "
                "for a gradual ramp, leave out initial_epoch or move the schedule later"
            )

    def _steps_skipped(self) -> int:
        if self._epochs.steps:
            return self._epochs.first * self._epochs.steps
        if steps := batches_trained(self.model.optimizer):
            return steps
        raise PrunerError(
            f"the step at which epoch {self._epochs.first} begins is unknown: "
            "pass steps_per_epoch to `fit`, or restore the optimizer with the model"
        )

    def _warn_if_too_short(self) -> None:
        """Warn at the start if the run will stop before the schedule ends."""
        steps_left, schedule = self._epochs.steps_from(self._epochs.first), self.masking.schedule
        if steps_left and not schedule.ramp and self.step + len(steps_left) < schedule.end:
            message = (
                f"this run will stop at step {self.step + len(steps_left)}, short of the final "
                f"sparsity at step {schedule.end}; add epochs, or lower the schedule's end_step"
            )
            warnings.warn(message, PruningWarning, stacklevel=2)

    def _warn(self, message: str) -> None:
        self._warnings.append(message)
        warnings.warn(message, PruningWarning, stacklevel=2)
