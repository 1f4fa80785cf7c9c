"""Every change that the callback makes to the user's objects, and its undoing.

Keras calls callbacks in the user's order, and not at all inside an execution of several steps. Each
change does what a callback therefore cannot. None is part of a saved model.

    What                     Why                                       Until
    model.train_function     update masks before any callback looks    `fit` ends
    the model's epoch logs   `sparsity` reaches earlier callbacks      `fit` ends
    model.train_step         mask weights that skip their constraint   the function is made
    each variable.constraint mask after each change by an optimizer    the step is traced
    history.on_train_end     see what later callbacks have restored    it is called
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import keras
import tensorflow as tf

from pruner._internals import keep_in_epoch_logs, reset_epoch_logs
from pruner.training.masking import Masking

LOG_KEY = "sparsity"

TrainFunction = Callable[[Any], Any]


class FitPatches:
    """Sends the batches of one `fit` to `train`, which passes them on to `train_masked`."""

    def __init__(self, model: keras.Model, train: TrainFunction) -> None:
        self._model, self._train = model, train
        self._history = getattr(model, "history", None)
        self._masked_function: TrainFunction | None = None
        self._batch_is_due = False

    def begin_batch(self) -> bool:
        """Put the patches in place, and say whether the last batch went through them."""
        # Checked for each batch, because another callback may compile the model again.
        if self._model.train_function != self._train_function:
            self._masked_function = None
            self._model.train_function = self._train_function
            keep_in_epoch_logs(self._model, LOG_KEY)
        missed, self._batch_is_due = self._batch_is_due, True
        return not missed

    def train_masked(self, masking: Masking, iterator: Any) -> Any:
        """Run one execution of the model's own steps, with removed weights held at zero."""
        if self._masked_function is None:
            self._masked_function = _make_masked_function(self._model, masking)
            self._model.train_function = self._train_function
        return self._masked_function(iterator)

    def undo(self) -> None:
        self._masked_function = None
        self._model.make_train_function(force=True)
        reset_epoch_logs(self._model)

    def after_other_callbacks(self, check: Callable[[], None]) -> None:
        """Run `check` when History ends, which is after EarlyStopping has restored any weights."""
        if (history := self._history) is None:
            return
        undo = ExitStack()

        def on_train_end(logs: Any = None) -> None:
            undo.close()
            history.on_train_end(logs)
            check()

        undo.enter_context(_overridden(history, "on_train_end", on_train_end))

    def _train_function(self, iterator: Any) -> Any:
        is_due, self._batch_is_due = self._batch_is_due, False
        if is_due and getattr(self._model, "history", None) is self._history:
            return self._train(iterator)
        # Another `fit`: ours ended in an exception, after which Keras calls no on_train_end.
        self.undo()
        return self._model.train_function(iterator)


class _MaskConstraint(keras.constraints.Constraint):
    """Masks one variable and its moving averages, together with the user's constraint on it."""

    def __init__(self, masking: Masking, name: str) -> None:
        self._masking, self._name = masking, name
        self.variable = masking.planned.by_name[name]
        self._users_constraint = self.variable.constraint
        self._installations = 0
        self.was_applied = False

    def __call__(self, weights: Any) -> tf.Tensor:
        self.was_applied = True
        self._masking.apply_to_averages(self._name)
        masked = self._masking.masked(self._name, tf.convert_to_tensor(weights))
        if self._users_constraint is None:
            return masked
        # Twice, so that a norm is that of the kept weights, and no constraint revives one.
        return self._masking.masked(self._name, self._users_constraint(masked))

    @contextmanager
    def installed(self) -> Iterator[None]:
        """Make this the variable's constraint. The replicas of a strategy overlap in here."""
        self.variable.constraint = self
        self._installations += 1
        try:
            yield
        finally:
            self._installations -= 1
            if not self._installations:
                self.variable.constraint = self._users_constraint


def _make_masked_function(model: keras.Model, masking: Masking) -> TrainFunction:
    """Make the model's train function again, around a step that keeps removed weights at zero."""
    train_step = model.train_step
    constraints = {name: _MaskConstraint(masking, name) for name in masking.planned.by_name}
    # A step that is a `tf.function` keeps its trace, and would keep the constraints after `fit`.
    keeps_its_trace = isinstance(train_step, tf.types.experimental.PolymorphicFunction)

    def masked_step(data: Any) -> Any:
        # This runs only while Keras traces the step, unless the model runs eagerly.
        with ExitStack() as stack:
            for constraint in () if keeps_its_trace else constraints.values():
                stack.enter_context(constraint.installed())
            logs = train_step(data)
        # A custom step can go round the constraints, such as by updating raw tf.Variables.
        for name, constraint in constraints.items():
            if constraint.variable.trainable and not constraint.was_applied:
                masking.apply(name)
        return logs

    with _overridden(model, "train_step", masked_step):
        model.make_train_function(force=True)
    train_function: TrainFunction = model.train_function
    return train_function


@contextmanager
def _overridden(owner: object, method: str, replacement: Callable[..., Any]) -> Iterator[None]:
    """Replace a method of one object, and put back any earlier replacement afterwards."""
    attributes = vars(owner)
    previous = attributes.get(method)
    attributes[method] = replacement
    try:
        yield
    finally:
        del attributes[method]
        if previous is not None:
            attributes[method] = previous
