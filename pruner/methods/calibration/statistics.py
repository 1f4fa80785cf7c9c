"""Sums up, over all batches, the statistics from which a linear op is fitted.

An op is fitted from its input in the pruned model to its output in the dense model. Where that
output is added to a skip connection, the target is chosen so that the sum matches instead.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from pruner.errors import PrunerError
from pruner.methods.calibration.dtypes import widened
from pruner.methods.calibration.moments import Moments
from pruner.methods.context import Context
from pruner.methods.importance import Importance, OutputMetric
from pruner.models.linear import LinearForm
from pruner.models.protocol import LayerInputs, LinearOp, ParallelOps, SequentialPass
from pruner.recipes.plan import BasePlan

_LEAST_GAIN = 0.1  # of the typical gain; an output below it does not make up for a skip's error

DenseAndPruned = Iterable[tuple[LayerInputs, LayerInputs]]
"""For each batch, what reaches some ops in the dense model and in the pruned one."""


@dataclass(frozen=True)
class LayerStatistics:
    """All that is needed to refit one linear op, and to compute its error without the samples.

    Methods take a kernel as `matrices` of `[groups, features, outputs]`.
    """

    op: LinearOp
    moments: Moments
    """The moments of the op's input in the pruned model, and of the output that it should give."""
    output_squares: tf.Tensor
    """Each dense output's sum of squares, with the bias and any unscaled skip connection added."""
    metric: OutputMetric
    """How much an error in each of the op's outputs counts."""
    is_weighted: bool
    """Whether errors are weighted by gradients. If not, they are relative to the output's size."""

    def for_fit(self, has_free_bias: bool) -> Moments:
        """Return centred moments if a bias can absorb the means, and otherwise uncentred ones."""
        return self.moments if has_free_bias else self.moments.uncentred()

    def relative_error(self, matrices: tf.Tensor, shift: Any = 0.0) -> float | None:
        """Return the relative L2 error of the output, with this kernel and change of bias."""
        size = float(tf.reduce_sum(self.output_squares))
        return math.sqrt(self.moments.squared_error(matrices, shift) / size) if size else None

    def cost_of(self, matrices: tf.Tensor) -> float:
        """Return the sum of squared errors with this kernel and the unchanged bias.

        Each output is weighted by the diagonal of `metric`.
        """
        return self.moments.uncentred().unexplained_sum(matrices, self.metric.scales)


def collect_statistics(
    context: Context[BasePlan],
    ops: ParallelOps,
    batches: DenseAndPruned,
    importance: Importance | None,
) -> Iterator[LayerStatistics]:
    """Yield the statistics of each of `ops`. Without `importance`, all rows count alike.

    The ops share their input, so they are collected as one wide op whose outputs are then divided.
    """
    kernels = [op.form.matrices(widened(context.tensor(op.kernel))) for op in ops]
    joined = tf.concat(kernels, axis=2)
    biases = tf.concat([_bias_row(context, *pair) for pair in zip(ops, kernels, strict=True)], 2)
    moments, squares = Moments(), tf.zeros(joined.shape[2], tf.float64)
    gain = tf.ones([1], joined.dtype)
    weights_by_batch = importance.row_weights(ops) if importance else iter(())

    def examples() -> Iterator[tuple[tf.Tensor, tf.Tensor, tf.Tensor]]:
        nonlocal squares, gain
        for dense, pruned in batches:
            if dense.gain is not None:
                gain = tf.reshape(tf.cast(dense.gain, joined.dtype), [-1])
            waiting = next(weights_by_batch, ())
            for x, y, dense_output in _examples(ops[0].form, joined, dense, pruned, gain):
                taken, waiting = waiting[: x.shape[1]], waiting[x.shape[1] :]
                # A layer that works out its own rows may have other ones in its output.
                weights = taken if len(taken) == x.shape[1] else tf.ones(x.shape[1])
                weights = tf.reshape(tf.cast(weights, x.dtype), [1, -1, 1])
                batch_squares = tf.reduce_sum(weights * tf.square(dense_output + biases), [0, 1])
                squares += tf.cast(batch_squares, tf.float64)
                yield x, y, weights

    moments.add_all(examples())
    if moments.rows:
        _check_finite(ops, moments.is_finite())
    start = 0
    for op, kernel in zip(ops, kernels, strict=True):
        stop = start + kernel.shape[2]
        op_moments = moments.columns(start, stop) if moments.rows else moments
        op_squares = squares[start:stop]
        if importance:
            metric = importance.metric(ops, op.kernel, gain, op_moments.yy)
        else:
            size = float(tf.reduce_sum(op_squares * tf.square(tf.cast(gain, tf.float64))))
            metric = OutputMetric(gain / math.sqrt(size or 1))
        yield LayerStatistics(op, op_moments, op_squares, metric, importance is not None)
        start = stop


def mean_squares(layer_pass: SequentialPass, ops: ParallelOps) -> tf.Tensor | None:
    """Return each dense input's mean square as `[groups, features, 1]`, without other moments."""
    form, total, count = ops[0].form, 0.0, 0
    for dense, _ in layer_pass.observe(ops):
        for inputs in dense.inputs:
            for piece in form.pieces(inputs):
                rows = form.rows(widened(inputs[piece]))
                total += tf.cast(tf.reduce_sum(tf.square(rows), axis=1), tf.float64)
                count += rows.shape[1]
    _check_finite(ops, tf.math.is_finite(tf.reduce_sum(total)))
    return tf.expand_dims(total / count, -1) if count else None


def wanda_scores(kernel: tf.Tensor, form: LinearForm, mean_squares: tf.Tensor) -> tf.Tensor:
    """Return each weight times the root mean square of its input, in the kernel's shape."""
    matrices = form.matrices(widened(kernel))
    return form.kernel(matrices * tf.cast(tf.sqrt(mean_squares), matrices.dtype), kernel)


def _bias_row(context: Context[BasePlan], op: LinearOp, matrices: tf.Tensor) -> tf.Tensor:
    zeros = tf.zeros_like(matrices[:, :1])
    if op.bias is None:
        return zeros
    return tf.reshape(tf.cast(context.tensor(op.bias), zeros.dtype), zeros.shape)


def _examples(
    form: LinearForm, kernels: tf.Tensor, dense: LayerInputs, pruned: LayerInputs, gain: Any
) -> Iterator[tuple[tf.Tensor, tf.Tensor, tf.Tensor]]:
    """Yield the pruned model's rows, their targets, and the dense output without its bias."""
    for dense_input, pruned_input in zip(dense.inputs, pruned.inputs, strict=True):
        for piece in form.pieces(dense_input):
            x = dense_x = form.rows(tf.cast(dense_input[piece], kernels.dtype))
            if pruned is not dense:
                x = form.rows(tf.cast(pruned_input[piece], kernels.dtype))
            y = dense_output = dense_x @ kernels
            if dense.skip is not None and tf.size(dense.skip[piece]) == tf.size(y):
                # The sum is what must stay, so the layer also makes up for the other term's error.
                dense_skip, pruned_skip = (
                    tf.reshape(tf.cast(skip[piece], y.dtype), y.shape)
                    for skip in (dense.skip, pruned.skip)
                    if skip is not None
                )
                if dense.gain is None:
                    dense_output = y + dense_skip
                    y = dense_output - pruned_skip
                else:
                    y += (dense_skip - pruned_skip) * _damped_reciprocal(gain)
            yield x, y, dense_output


def _damped_reciprocal(gain: tf.Tensor) -> tf.Tensor:
    squares = tf.square(gain)
    return tf.math.divide_no_nan(gain, squares + _LEAST_GAIN**2 * tf.reduce_mean(squares))


def _check_finite(ops: ParallelOps, is_finite: object) -> None:
    if not is_finite:
        raise PrunerError(
            f"on the calibration data, the input of {ops[0].kernel} overflows or holds NaN; "
            "check that the data is scaled as it was in training"
        )
