"""Knowledge distillation: trains a student's outputs and hidden states to match its teacher's."""

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping
from functools import partial

import numpy as np
import tensorflow as tf

from pruner.data.disk_list import DiskList
from pruner.data.runnable import Inputs, PaddingMasks, Task
from pruner.methods.divergence import divergence, relative_squared_error
from pruner.models.protocol import Activations, Student, Trainable

_STATES_WEIGHT = 1.0
_MOMENTUM, _SQUARES_MOMENTUM = 0.9, 0.99
_LEAST_VECTOR_SIZE = 0.1  # a bias that starts at zero must still be able to move


class Distillation:
    """Trains the pruned model, `student`, to imitate the dense one, `teacher`.

    `validation` holds batches of inputs that are not trained on.
    """

    def __init__(self, teacher: Trainable, student: Student, validation: DiskList) -> None:
        self._teacher, self._student, self._task = teacher, student, teacher.task
        self._padding_masks = teacher.input_spec.padding_masks or (lambda _: ())
        self._validation = DiskList()
        for inputs in validation:
            outputs = [y.numpy() for y in teacher.activations(inputs).outputs]
            self._validation.append((inputs, outputs, self._padding_masks(inputs)))
        self._sizes = {name: _size(weight) for name, weight in student.weights.items()}
        # A weight whose gradient is always zero never moves, so masks hold exactly.
        self._masks = {
            name: weight != 0
            for name, weight in student.weights.items()
            if weight.shape.rank > 1
            and 0 < tf.math.count_nonzero(weight) < tf.size(weight, tf.int64)
        }

    def validation_loss(self) -> float:
        """Return the student's divergence on the validation samples, or infinity for NaN."""
        losses, rows = [], []
        for inputs, dense, masks in self._validation:
            pruned = self._student.activations(inputs).outputs
            losses.append(float(divergence(self._task, dense, pruned, masks)))
            rows.append(len(dense[0]))
        mean = float(np.average(losses, weights=rows))
        return mean if math.isfinite(mean) else math.inf

    def steps(self, batches: Iterable[Inputs], rates: Iterable[float]) -> Iterator[None]:
        """Take one step of Adam for each of `rates`, on the next batch, and yield after each.

        A tensor's learning rate is the rate times the root mean square of its nonzero values before
        training.
        """
        weights = self._student.weights
        slots = {
            name: [tf.Variable(tf.zeros_like(weight)) for _ in range(2)]
            for name, weight in weights.items()
        }
        for step, rate, inputs in zip(itertools.count(1), rates, batches):
            dense, masks = self._teacher.activations(inputs), self._padding_masks(inputs)
            loss = partial(_loss, self._task, masks, dense)
            for name, gradient in self._student.gradients(inputs, loss).items():
                if name in self._masks:
                    gradient = tf.where(self._masks[name], gradient, 0.0)
                tf.raw_ops.ResourceApplyAdam(
                    var=weights[name].handle,
                    m=slots[name][0].handle,
                    v=slots[name][1].handle,
                    beta1_power=_MOMENTUM**step,
                    beta2_power=_SQUARES_MOMENTUM**step,
                    lr=rate * self._sizes[name],
                    beta1=_MOMENTUM,
                    beta2=_SQUARES_MOMENTUM,
                    epsilon=1e-10,
                    grad=gradient,
                )
            yield

    def close(self) -> None:
        self._validation.close()


def _loss(task: Task, masks: PaddingMasks, dense: Activations, pruned: Activations) -> tf.Tensor:
    pairs = _matching_states(dense.states, pruned.states)
    states = sum(itertools.starmap(relative_squared_error, pairs)) / max(len(pairs), 1)
    return divergence(task, dense.outputs, pruned.outputs, masks) + _STATES_WEIGHT * states


def _matching_states(
    dense: Mapping[str, tf.Tensor], pruned: Mapping[str, tf.Tensor]
) -> list[tuple[tf.Tensor, tf.Tensor]]:
    """Pair the states that both models have, except those that a cut has made narrower."""
    return [(dense[name], x) for name, x in pruned.items() if x.shape == dense[name].shape]


def _size(weight: tf.Variable) -> float:
    """Return the root mean square of a weight's values that are not zero."""
    size = math.sqrt(2 * float(tf.nn.l2_loss(weight)) / max(int(tf.math.count_nonzero(weight)), 1))
    return size if weight.shape.rank > 1 and size else max(size, _LEAST_VECTOR_SIZE)
