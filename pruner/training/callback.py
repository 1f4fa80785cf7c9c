"""Pruning in `model.fit`."""

import itertools
from typing import Any

import keras
import tensorflow as tf

from pruner._internals import batches_trained
from pruner.errors import PrunerError
from pruner.models.keras.weights import model_weights
from pruner.recipes.recipe import Recipe, check_is_recipe
from pruner.reporting.report import Report
from pruner.training.patches import LOG_KEY, FitPatches
from pruner.training.progress import Epochs, FitProgress
from pruner.training.timetable import Ramp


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
        self._progress: FitProgress | None = None

    @property
    def masks(self) -> dict[str, tf.Tensor]:
        """A bool tensor for each pruned tensor, True where a weight is kept."""
        return self._progress.masking.current_masks() if self._progress else {}

    @property
    def thresholds(self) -> dict[str, float]:
        """The score that a block of each tensor needed to pass the last update."""
        return self._progress.masking.current_thresholds() if self._progress else {}

    def report(self) -> Report:
        """Describe the present masks."""
        if self._progress is None:
            raise PrunerError("there is nothing to report before `fit` has trained a batch")
        return self._progress.report()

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
            iterator = _build_on_first_batch(model, iterator)
            epochs = Epochs(self._epoch, self.params["epochs"], steps)
            self._progress = FitProgress(model, self._recipe, self._ramp, epochs, self._progress)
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
