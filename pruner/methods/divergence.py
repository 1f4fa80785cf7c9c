"""Measures how far a pruned model's outputs are from the dense model's, without labels.

It also draws the random vectors that are backpropagated to estimate how much each layer affects
that distance. A `Task` says what an output holds, such as logits, probabilities or embeddings.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from pruner.data.runnable import BINARY_TASKS, CLASS_TASKS, PaddingMasks, Task

_LEAST_PROBABILITY = 1e-12


def divergence(
    task: Task, dense: Sequence[Any], pruned: Sequence[Any], masks: PaddingMasks = ()
) -> tf.Tensor:
    """Return the distance between two models' lists of outputs for one batch, as a scalar.

    `task` describes the first output. For classes and tokens, its distance is the mean
    Kullback-Leibler divergence in nats, and otherwise it is the relative squared error. The
    relative squared error of each further floating-point output is added. The padding that `masks`
    mark does not count.
    """

    def real_rows(y: Any, mask: Any) -> tf.Tensor:
        y = tf.cast(y, tf.float32)
        chooses_a_token = y.shape.rank == 2 and task in CLASS_TASKS  # Its rows must stay whole.
        has_padding = mask is not None and y.shape[:2] == mask.shape and not chooses_a_token
        return tf.boolean_mask(y, mask) if has_padding else y

    pairs = [
        (real_rows(a, mask), real_rows(b, mask))
        for a, b, mask in zip(dense, pruned, masks or [None] * len(dense), strict=True)
        if tf.as_dtype(a.dtype).is_floating
    ]
    return sum(_between(task if index == 0 else "other", *pair) for index, pair in enumerate(pairs))


def relative_squared_error(dense: tf.Tensor, pruned: tf.Tensor) -> tf.Tensor:
    """Return `‖pruned − dense‖² / ‖dense‖²`, or 0 if `dense` is all zero."""
    return tf.math.divide_no_nan(tf.nn.l2_loss(pruned - dense), tf.nn.l2_loss(dense))


class RandomDirections:
    """Draws, for each output of a batch, a random array of its shape to backpropagate.

    For classes and tokens it is the gradient of the log-odds of a class that is drawn from the
    model's own prediction. Otherwise it is random signs, divided by the norm of the output.
    """

    def __init__(self, task: Task) -> None:
        self._task, self._random = task, np.random.default_rng(0)
        self._sizes: dict[int, float] = {}
        """The norm of a sample in each output. The first batch sets it for all the others."""

    def __call__(self, outputs: Sequence[NDArray[Any]]) -> list[NDArray[np.float32]]:
        arrays = (np.asarray(y, np.float32) for y in outputs)
        return [np.asarray(self._direction(*item), np.float32) for item in enumerate(arrays)]

    def _direction(self, index: int, output: NDArray[np.float32]) -> Any:
        task = self._task if index == 0 else "other"
        if _has_classes(task, output):
            direction = _log_odds_gradient(_as_logits(task, output), self._random)
            return direction / (output + _LEAST_PROBABILITY if task == "probabilities" else 1)
        signs = np.sign(self._random.random(output.shape) - 0.5)
        if task in BINARY_TASKS:
            slope = output * (1 - output) + _LEAST_PROBABILITY
            return signs / slope if task == "binary probabilities" else signs
        if task == "embedding":  # Only a vector's direction counts, and not its length.
            unit = tf.nn.l2_normalize(output, -1).numpy()
            signs -= unit * np.sum(signs * unit, axis=-1, keepdims=True)
        size = np.linalg.norm(output.astype(np.float64)) / len(np.atleast_1d(output)) ** 0.5
        return signs / self._sizes.setdefault(index, float(size) or 1)


def _between(task: Task, dense: tf.Tensor, pruned: tf.Tensor) -> tf.Tensor:
    if task == "embedding":
        return relative_squared_error(*(tf.nn.l2_normalize(y, -1) for y in (dense, pruned)))
    if task not in BINARY_TASKS and not _has_classes(task, dense):
        return relative_squared_error(dense, pruned)
    wanted, found = (tf.nn.log_softmax(_as_logits(task, y)) for y in (dense, pruned))
    rows = tf.reduce_sum(tf.exp(wanted) * (wanted - found), axis=-1)
    return tf.reduce_mean(rows) if tf.size(rows) else tf.reduce_sum(rows)  # All may be padding.


def _log_odds_gradient(logits: tf.Tensor, random: np.random.Generator) -> tf.Tensor:
    """Unlike the gradient of a log-probability, this does not vanish where the model is sure."""
    cumulative = tf.cumsum(tf.nn.softmax(logits), axis=-1)
    draws = random.random((*logits.shape[:-1], 1)).astype(np.float32)
    drawn = tf.searchsorted(cumulative, draws * cumulative[..., -1:])[..., 0]
    is_drawn = tf.one_hot(drawn, logits.shape[-1])
    return is_drawn - tf.nn.softmax(logits - 1e9 * is_drawn)


def _has_classes(task: Task, output: Any) -> bool:
    return task in (*CLASS_TASKS, "language") and output.shape[-1] > 1


def _as_logits(task: Task, output: Any) -> tf.Tensor:
    """Return logits over the last axis. Each binary decision gets an axis of two classes."""
    if task in BINARY_TASKS:
        other = 1 - output if task == "binary probabilities" else tf.zeros_like(output)
        output = tf.stack([other, output], axis=-1)
    return tf.math.log(output + _LEAST_PROBABILITY) if task.endswith("probabilities") else output
