"""Pruning in `model.fit`."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from pruner._internals import batches_trained, keep_in_epoch_logs, reset_epoch_logs
from pruner.errors import PrunerError
from pruner.models.keras.weights import model_weights
from pruner.recipes.recipe import Recipe, check_is_recipe
from pruner.reporting.report import Report
from pruner.training.patches import MaskedTrainFunction
from pruner.training.progress import Epochs, FitPruning
from pruner.training.timetable import Ramp

_LOG_KEY = "sparsity"


class PruningCallback(keras.callbacks.Callback):
    """Prunes on the recipe's schedule during `fit`, and logs `sparsity`.

    A schedule with no `end_step`, or none at all, is fitted to the length of the run.
    When `fit` ends the model is an ordinary one, so a later `fit` needs the callback again.

    Args:
        recipe: What to prune, and when.
        ramp: In place of the schedule's formula, a function from the step to the share of the
            final sparsity, between 0 and 1.
    """

    # The work is done inside the model's train function. That is after every callback has begun
    # the batch, or restored weights, and before any ends it, so their order does not matter.

    def __init__(self, recipe: Recipe, *, ramp: Ramp | None = None) -> None:
        super().__init__()
        check_is_recipe(recipe)
        self._recipe, self._ramp = recipe, ramp
        self._run: FitPruning | None = None
        self._masked: MaskedTrainFunction | None = None
        self._installed: Any = None  # `_train`, as the model holds it
        self._batch: int | None = None  # begun, and not yet trained

    @property
    def masks(self) -> dict[str, tf.Tensor]:
        """A bool tensor for each pruned tensor, True where a weight is kept."""
        return self._run.masking.current_masks() if self._run else {}

    @property
    def thresholds(self) -> dict[str, float]:
        """The score that a block of each tensor needed to pass the last update."""
        return self._run.masking.current_thresholds() if self._run else {}

    def report(self) -> Report:
        """Describe the present masks."""
        if self._run is None:
            raise PrunerError("there is nothing to report before `fit` has trained a batch")
        return self._run.report()

    def on_train_begin(self, logs: Any = None) -> None:
        self._started, self._installed, self._batch = False, None, None
        self._history = getattr(self.model, "history", None)

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._epoch = epoch

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        if self._batch is not None:
            raise PrunerError(
                "the last batch trained without masks, because something replaced the model's "
                "train_function; give `fit` one PruningCallback, with a rule for each part"
            )
        self._batch = batch
        # Checked for each batch, because another callback may compile the model again.
        if self._installed is None or self.model.train_function is not self._installed:
            self._masked = None
            self.model.train_function = self._installed = functools.partial(self._train, self.model)
            keep_in_epoch_logs(self.model, _LOG_KEY)

    def on_train_end(self, logs: Any = None) -> None:
        _make_ordinary(self.model)
        self._masked = self._installed = None
        if self._run and self._started:
            self._run.finish()
            if self._history is not None:
                _after_other_callbacks(self._history, self._run.check_zeros)

    def _train(self, model: keras.Model, iterator: Any) -> Any:
        batch, self._batch = self._batch, None
        if batch is None or getattr(model, "history", None) is not self._history:
            # Not this callback's `fit`: that one ended in an exception, with no on_train_end.
            _make_ordinary(model)
            return model.train_function(iterator)

        steps = self.params.get("steps")
        if self._run is None or not self._started:
            iterator = _build_on_first_batch(model, iterator)
            epochs = Epochs(self._epoch, self.params["epochs"], steps)
            self._run = FitPruning(model, self._recipe, self._ramp, epochs, self._run)
            self._started = True
        if self._masked is None:
            self._masked = MaskedTrainFunction(model, self._run.masking)
            model.train_function = self._installed

        if steps:
            logs = self._masked(iterator)
            self._run.advance(min(model.steps_per_execution, steps - batch))
        else:
            # Only the optimizer, if it is the one in use, knows how soon the data ran out.
            before = batches_trained(model.optimizer)
            logs = self._masked(iterator)
            after = batches_trained(model.optimizer)
            self._run.advance(after - before if after else model.steps_per_execution)
        return {**logs, _LOG_KEY: self._run.sparsity}


def _make_ordinary(model: keras.Model) -> None:
    model.make_train_function(force=True)
    reset_epoch_logs(model)


def _build_on_first_batch(model: keras.Model, iterator: Any) -> Any:
    """Create the weights that `fit` would create in its first step. No batch is lost."""
    try:
        model_weights(model)
    except PrunerError:
        if type(model).call is keras.Model.call:
            raise
        data = next(iterator)
        model(keras.utils.unpack_x_y_sample_weight(data)[0])
        return itertools.chain([data], iterator)
    return iterator


def _after_other_callbacks(history: keras.callbacks.History, check: Callable[[], None]) -> None:
    """Keras ends with History, by when an EarlyStopping listed later has restored its weights."""

    def on_train_end(logs: Any = None) -> None:
        del history.on_train_end
        history.on_train_end(logs)
        check()

    history.on_train_end = on_train_end
