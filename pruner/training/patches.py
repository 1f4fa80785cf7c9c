"""A Keras train function that keeps removed weights at zero, and leaves the model as it was."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any
from unittest.mock import patch

import keras
import tensorflow as tf

from pruner.training.masking import Masking


class MaskedTrainFunction:
    """Masks each weight in a constraint, which runs whenever an optimizer changes that weight.

    Keras reads constraints while it traces, so they are in place only during a call: no saved
    file, later `fit` or exception finds them on the model.
    """

    def __init__(self, model: keras.Model, masking: Masking) -> None:
        self._masking = masking
        self._constrained: set[str] = set()
        train_step = model.train_step
        # A train_step with a trace of its own would keep the constraints after `fit`.
        has_own_trace = isinstance(train_step, tf.types.experimental.PolymorphicFunction)
        self._constraints = [
            (variable, self._constraint(name, variable.constraint))
            for name, variable in masking.trainee.variables.items()
            if not has_own_trace
        ]

        def masked_step(data: Any) -> Any:
            logs = train_step(data)
            # A custom step can go round the constraints, such as by updating raw tf.Variables.
            for name, variable in masking.trainee.variables.items():
                if variable.trainable and name not in self._constrained:
                    masking.apply(name)
            return logs

        with patch.object(model, "train_step", masked_step):
            model.make_train_function(force=True)
        self._train_function = model.train_function

    def __call__(self, iterator: Any) -> Any:
        with ExitStack() as stack:
            for variable, constraint in self._constraints:
                stack.callback(setattr, variable, "constraint", variable.constraint)
                variable.constraint = constraint
            return self._train_function(iterator)

    def _constraint(self, name: str, own: Callable[[Any], Any] | None) -> Callable[[Any], Any]:
        def constrain(weights: Any) -> tf.Tensor:
            self._constrained.add(name)
            self._masking.apply_to_averages(name)
            masked = self._masking.masked(name, tf.convert_to_tensor(weights))
            # Twice, so that a norm is that of the kept weights, and no constraint revives one.
            return masked if own is None else self._masking.masked(name, own(masked))

        return constrain
