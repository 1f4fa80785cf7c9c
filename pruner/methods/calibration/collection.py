"""Collects the statistics from which each linear op is fitted.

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
from pruner.methods.context import CalibrationContext, Context
from pruner.models.linear import LinearForm
from pruner.models.protocol import LayerInputs, LinearOp, ParallelOps, SequentialPass
from pruner.recipes.plan import BasePlan

MOST_FEATURES = 16_384
"""A layer's statistics grow with the square of its inputs: 1 GiB a matrix at this size."""

_FEWEST_ROWS, _MOST_FEATURES_A_ROW = 8, 64
_LEAST_GAIN = 0.1  # of the typical gain; an output below it does not make up for a skip's error

DenseAndPruned = Iterable[tuple[LayerInputs, LayerInputs]]
"""For each batch, what reaches some ops in the dense model and in the pruned one."""


@dataclass(frozen=True)
class LayerStatistics:
    op: LinearOp
    moments: Moments
    """Of the op's input in the pruned model, and of the output that matches the dense model."""
    output_squares: tf.Tensor
    """Each dense output's sum of squares, with the bias and any unscaled skip connection added."""
    gain: Any
    """How much an error in each output counts: usually what the model multiplies it by."""

    def for_fit(self, has_free_bias: bool) -> Moments:
        """Return centred moments if a bias can absorb the means, and otherwise uncentred ones."""
        return self.moments if has_free_bias else self.moments.uncentred()

    def relative_error(self, matrices: tf.Tensor, shift: Any = 0.0) -> float | None:
        """Return the relative L2 error of the output, with this kernel and change of bias."""
        size = float(tf.reduce_sum(self.output_squares))
        return math.sqrt(self.moments.squared_error(matrices, shift) / size) if size else None

    def mean_square_output(self) -> float:
        """Return the mean squared norm of the dense outputs times their gain, or 1 if it is 0."""
        total = tf.reduce_sum(self.output_squares * tf.square(tf.cast(self.gain, tf.float64)))
        return float(total) / self.moments.count or 1.0


class StatisticsCollector:
    """Yields each kernel's name with its statistics, or with the reason why it has none.

    Kernels come in the model's order. The caller may substitute new values for one in the pass
    before it asks for the next, whose statistics then reflect that change.
    """

    def __init__(self, context: CalibrationContext[BasePlan], layer_pass: SequentialPass) -> None:
        self._context, self._pass = context, layer_pass
        self._order, self._obstacles = affordable_ops(layer_pass)
        self._sizes = {info.name: info.size for info in context.plan.tensors}
        self._short_of_data: dict[str, str] = {}
        self._distinct_share = context.distinct_share  # Now, while nothing else reads the batches.

    def __iter__(self) -> Iterator[tuple[str, LayerStatistics | str]]:
        # These go first, so that the layers after them can make up for them.
        yield from self._obstacles.items()
        done = self._size_of(self._obstacles)
        total = done + self._size_of(op.kernel for ops in self._order for op in ops)
        for ops in self._order:
            size = self._size_of(op.kernel for op in ops)
            batches = self._with_progress(self._pass.observe(ops), done, size, total)
            for statistics in _collect(self._context, ops, batches):
                name = statistics.op.kernel
                if reason := _lack_of_data(statistics, self._distinct_share):
                    self._short_of_data[name] = reason
                yield name, reason or statistics
            done += size
            self._context.progress.update(done, total)
        self._context.progress.update(total, total)

    def warnings(self) -> list[str]:
        """Return a warning if most of the weights could not be calibrated."""
        reached = [op.kernel for ops in self._order for op in ops]
        if not reached:
            return ["no layer can be calibrated; all are pruned by magnitude"]
        if 2 * self._size_of(self._short_of_data) < self._size_of(reached):
            return []
        name, reason = next(iter(self._short_of_data.items()))
        return [
            f"the calibration data is too scarce or too uniform to fit on ({name}: {reason}), so "
            f"{len(self._short_of_data)} of {len(reached)} layers are pruned by magnitude; "
            "give a few hundred different samples"
        ]

    def _with_progress(
        self, batches: DenseAndPruned, done: int, size: int, total: int
    ) -> DenseAndPruned:
        for number, batch in enumerate(batches, start=1):
            yield batch
            share = min(number / len(self._context.batches), 1)  # A model may split its batches.
            # Collecting is about half of a layer's work, and solving is the other half.
            self._context.progress.update(done + int(size * share) // 2, total)

    def _size_of(self, names: Iterable[str]) -> int:
        return sum(self._sizes[name] for name in names)


def affordable_ops(layer_pass: SequentialPass) -> tuple[list[ParallelOps], dict[str, str]]:
    """Return the ops whose statistics fit in memory, and why each other kernel has none."""
    order, obstacles = [], dict(layer_pass.obstacles)
    for ops in layer_pass.order:
        form = ops[0].form
        if form.groups * form.features**2 <= MOST_FEATURES**2:
            order.append(ops)
        else:
            reason = f"{form.groups * form.features:,} inputs are too many to calibrate"
            obstacles |= {op.kernel: reason for op in ops}
    return order, obstacles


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


def _collect(
    context: Context[BasePlan], ops: ParallelOps, batches: DenseAndPruned
) -> Iterator[LayerStatistics]:
    """Ops that share their input are collected as one wide op, whose outputs are then divided."""
    kernels = [op.form.matrices(widened(context.tensor(op.kernel))) for op in ops]
    joined = tf.concat(kernels, axis=2)
    biases = tf.concat([_bias_row(context, *pair) for pair in zip(ops, kernels, strict=True)], 2)
    moments, squares, gain = Moments(), tf.zeros(joined.shape[2], tf.float64), 1.0

    def examples() -> Iterator[tuple[tf.Tensor, tf.Tensor]]:
        nonlocal squares, gain
        for dense, pruned in batches:
            if dense.gain is not None:
                gain = tf.reshape(tf.cast(dense.gain, joined.dtype), [-1])
            for x, y, dense_output in _examples(ops[0].form, joined, dense, pruned, gain):
                batch_squares = tf.reduce_sum(tf.square(dense_output + biases), [0, 1])
                squares += tf.cast(batch_squares, tf.float64)
                yield x, y

    moments.add_all(examples())
    if not moments.count:
        yield from (LayerStatistics(op, moments, squares, gain) for op in ops)
        return
    _check_finite(ops, moments.is_finite())
    start = 0
    for op, kernel in zip(ops, kernels, strict=True):
        stop = start + kernel.shape[2]
        op_moments = moments.columns(start, stop)
        op_gain = gain if op.parts == 1 else _gain_that_evens_parts(op_moments, op.parts)
        yield LayerStatistics(op, op_moments, squares[start:stop], op_gain)
        start = stop


def _gain_that_evens_parts(moments: Moments, parts: int) -> tf.Tensor:
    """Fused outputs differ in scale, and the smaller would otherwise lose most of the blocks."""
    spreads = tf.sqrt(tf.reduce_mean(tf.reshape(moments.yy, [parts, -1]), axis=1))
    gains = tf.math.divide_no_nan(tf.reduce_mean(spreads), spreads)
    return tf.repeat(gains, moments.yy.shape[-1] // parts)


def _lack_of_data(statistics: LayerStatistics, distinct_share: float) -> str | None:
    moments, features = statistics.moments, statistics.op.form.features
    rows = round(moments.count * distinct_share)
    if not moments.count:
        return "no sample reaches it"
    if rows < max(_FEWEST_ROWS, features / _MOST_FEATURES_A_ROW):
        return f"it sees too few different rows, {rows} for {features:,} inputs"
    return "its input is the same for every sample" if moments.is_constant() else None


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
