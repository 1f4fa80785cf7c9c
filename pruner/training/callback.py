"""Pruning in `model.fit`."""

import itertools
import warnings
from collections.abc import Iterator
from typing import Any

import keras
import tensorflow as tf

from pruner._internals import batches_trained
from pruner.errors import PrunerError, PruningWarning
from pruner.models.keras.parts import frozen_networks
from pruner.models.keras.weights import model_weights
from pruner.recipes.plan import Plan
from pruner.recipes.recipe import Recipe
from pruner.reporting.report import Report
from pruner.training.blocks import BlockMasking
from pruner.training.checks import check_trainable
from pruner.training.masking import Masking
from pruner.training.patches import LOG_KEY, FitPatches
from pruner.training.progress import Epochs, FitProgress
from pruner.training.schedule import Ramp, ResolvedSchedule, schedule_of
from pruner.training.units import UnitMasking
from pruner.training.variables import PlannedVariables


class PruningCallback(keras.callbacks.Callback):
    """Prunes on the recipe's schedule during `fit`, and logs `sparsity`.

    A schedule with no `end_step`, or none at all, is fitted to the length of the run.
    With `shrink` it zeroes whole units, which `shrink_model(model)` then cuts out.
    When `fit` ends the model is an ordinary one, so a later `fit` needs the callback again.

    Args:
        recipe: What to prune, and when.
        ramp: In place of the schedule's formula, a function from the step to the share of the
            final sparsity, between 0 and 1.
        model: The part of the fitted model to prune, such as a GAN's generator. Rules then match
            the names that its weights have on their own. A teacher is left alone without this.
        optimizer: One or more with `use_ema` that the model does not hold, to mask their averages.
    """

    # The work is done inside the model's train function. That is after every callback has begun
    # the batch, or restored weights, and before any ends it, so their order does not matter.

    def __init__(
        self,
        recipe: Recipe,
        *,
        ramp: Ramp | None = None,
        model: keras.Layer | None = None,
        optimizer: Any = None,
    ) -> None:
        super().__init__()
        check_trainable(recipe)
        if model is not None:
            _check_is_keras_3(model)
        self._recipe, self._ramp, self._part, self._optimizer = recipe, ramp, model, optimizer
        self._progress: FitProgress | None = None

    @property
    def masks(self) -> dict[str, tf.Tensor]:
        """A bool tensor for each pruned tensor, True where a weight is kept."""
        return self._progress.masking.current_masks() if self._progress else {}

    @property
    def thresholds(self) -> dict[str, float]:
        """The score that each tensor's blocks, or each group's units, needed at the last update."""
        return self._progress.masking.current_thresholds() if self._progress else {}

    def report(self) -> Report:
        """Describe the present masks."""
        if self._progress is None:
            raise PrunerError("there is nothing to report before `fit` has trained a batch")
        return self._progress.report()

    def set_model(self, model: keras.Model) -> None:
        _check_is_keras_3(model)
        super().set_model(model)

    def on_train_begin(self, logs: Any = None) -> None:
        self._patches = FitPatches(self.model, self._train)
        self._started = False

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._epoch = epoch

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        self._batch = batch
        if not self._patches.begin_batch():
            raise PrunerError(
                "the last batch trained without masks, because something replaced the model's "
                "train_function; give `fit` one PruningCallback, with a rule for each part"
            )

    def on_train_end(self, logs: Any = None) -> None:
        self._patches.undo()
        if self._progress and self._started:
            self._progress.finish()
            self._patches.after_other_callbacks(self._progress.check_zeros)

    def _train(self, iterator: Any) -> Any:
        model, steps = self.model, self.params.get("steps")
        if self._progress is None or not self._started:
            iterator = _build_on_first_batch(model, self._part or model, iterator)
            epochs = Epochs(self._epoch, self.params["epochs"], steps)
            self._progress = FitProgress(model, self._masking(epochs), epochs, self._progress)
            self._started = True
        progress = self._progress

        if steps:
            logs = self._patches.train_masked(progress.masking, iterator)
            progress.advance(min(model.steps_per_execution, steps - self._batch))
        else:
            # Only the optimizer, if it is the one in use, knows how soon the data ran out.
            before = batches_trained(model.optimizer)
            logs = self._patches.train_masked(progress.masking, iterator)
            after = batches_trained(model.optimizer)
            progress.advance(after - before if after else model.steps_per_execution)
        return {**logs, LOG_KEY: progress.sparsity}

    def _masking(self, epochs: Epochs) -> Masking:
        model, part = self.model, self._part
        if part is not None:
            _check_shares_weights(model, part)
        planned = PlannedVariables.of(part or model, self._recipe, model, self._optimizer)
        if part is None:
            planned = planned.with_warnings(_frozen_but_pruned(model, planned))
        for message in planned.plan.warnings:
            warnings.warn(message, PruningWarning, stacklevel=2)
        options = schedule_of(self._recipe, self._ramp)
        schedule = ResolvedSchedule.of(options, self._ramp, epochs.steps_from(0))
        if isinstance(planned.plan, Plan):
            return BlockMasking(planned, planned.plan, schedule)
        return UnitMasking(planned, planned.plan, schedule)


def _check_is_keras_3(model: Any) -> None:
    if isinstance(model, tf.Module) and not isinstance(model, keras.Layer):
        raise PrunerError(
            f"PruningCallback needs a Keras 3 model, and this {type(model).__name__} is not one; "
            "under tf_keras (Keras 2, or TF_USE_LEGACY_KERAS=1), make a PruningHook for the model "
            "and call its step() after each batch"
        )
    if not isinstance(model, keras.Layer):
        raise PrunerError(f"expected a Keras 3 model, not {type(model).__name__}")
    if (backend := keras.config.backend()) != "tensorflow":
        raise PrunerError(
            f"PruningCallback needs Keras's TensorFlow backend, not {backend}; "
            "set KERAS_BACKEND=tensorflow"
        )


def _check_shares_weights(fitted: keras.Model, part: keras.Layer) -> None:
    if set(map(id, fitted.weights)).isdisjoint(map(id, part.weights)):
        raise PrunerError(
            f"the callback's model, {part.name!r}, has no weight in {fitted.name!r}, which is "
            "being fitted; pass one of its parts, and not a copy"
        )


def _frozen_but_pruned(model: keras.Model, planned: PlannedVariables) -> Iterator[str]:
    pruned = set(map(id, planned.by_name.values()))
    for network in frozen_networks(model):
        if not pruned.isdisjoint(map(id, network.weights)):
            yield (
                f"{network.name!r} is frozen, yet pruned with the rest; if it only guides the "
                "training, skip it in a rule. PruningCallback(model=...) says what is to be pruned"
            )


def _build_on_first_batch(model: keras.Model, pruned: keras.Layer, iterator: Any) -> Any:
    """Create the weights that `fit` would create in its first step. No batch is lost."""
    try:
        model_weights(pruned)
    except PrunerError:
        if type(model).call is keras.Model.call:
            raise
        data = next(iterator)
        model(keras.utils.unpack_x_y_sample_weight(data)[0])
        return itertools.chain([data], iterator)
    return iterator
