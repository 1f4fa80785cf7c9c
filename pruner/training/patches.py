"""Every change that the callback makes to the user's objects, and its undoing.

Keras calls callbacks in the user's order and not at all inside an execution of several steps, so
each of these stands in for a hook that it lacks. None is part of a saved model.

    What                     Why                                       Until
    model.train_function     update masks before any callback looks    `fit` ends
    the model's epoch logs   `sparsity` reaches earlier callbacks      `fit` ends
    model.train_step         mask weights that skip their constraint   the function is made
    each variable.constraint mask after each change by an optimizer    the batch ends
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
        """Keras ends with History, by when a later EarlyStopping has restored its weights."""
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
    def __init__(self, masking: Masking, name: str) -> None:
        self._masking, self._name = masking, name
        self.variable = masking.planned.by_name[name]
        self._own = self.variable.constraint
        self.was_applied = False

    def __call__(self, weights: Any) -> tf.Tensor:
        self.was_applied = True
        self._masking.apply_to_averages(self._name)
        masked = self._masking.masked(self._name, tf.convert_to_tensor(weights))
        # Twice, so that a norm is that of the kept weights, and no constraint revives one.
        return masked if self._own is None else self._masking.masked(self._name, self._own(masked))

    @contextmanager
    def in_place(self) -> Iterator[None]:
        self.variable.constraint = self
        try:
            yield
        finally:
            self.variable.constraint = self._own


def _make_masked_function(model: keras.Model, masking: Masking) -> TrainFunction:
    train_step = model.train_step
    constraints = {name: _MaskConstraint(masking, name) for name in masking.planned.by_name}

    def masked_step(data: Any) -> Any:
        logs = train_step(data)
        # A custom step can go round the constraints, such as by updating raw tf.Variables.
        for name, constraint in constraints.items():
            if constraint.variable.trainable and not constraint.was_applied:
                masking.apply(name)
        return logs

    with _overridden(model, "train_step", masked_step):
        model.make_train_function(force=True)
    train_function: TrainFunction = model.train_function
    if isinstance(train_step, tf.types.experimental.PolymorphicFunction):
        return train_function  # A step with a trace of its own would keep the constraints for good.

    def constrained(iterator: Any) -> Any:
        # Keras reads constraints while it traces, which any call may do.
        with ExitStack() as stack:
            for constraint in constraints.values():
                stack.enter_context(constraint.in_place())
            return train_function(iterator)

    return constrained


@contextmanager
def _overridden(owner: object, method: str, replacement: Callable[..., Any]) -> Iterator[None]:
    """Replace a method of one object, which may already have one of its own."""
    attributes = vars(owner)
    own = attributes.get(method)
    attributes[method] = replacement
    try:
        yield
    finally:
        del attributes[method]
        if own is not None:
            attributes[method] = own
