"""Measures how much the model's output depends on each row and each output of a linear op.

A row is the op's output for one token, pixel or sample. One backward pass without labels gives the
gradient `g` of the model's output with respect to each row. An error `e` in that row moves the
model's output by `g · e`. The square of that is approximated as `weight × e M eᵀ`, with a weight
for each row and one matrix `M` for the op. Least squares can minimise that form, and it has the
same scale in every layer.
"""

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import tensorflow as tf

from pruner.data.disk_list import DiskList
from pruner.data.runnable import Task
from pruner.methods.divergence import RandomDirections
from pruner.models.protocol import ParallelOps, SequentialPass
from pruner.reporting.progress import Progress

_LEAST_ROW_WEIGHT = 0.02
_ENOUGH_EFFECTIVE_ROWS = 1024
_IDENTITY_SHARE = 0.1
"""The gradients miss what a large change does, so every output keeps some importance."""
_MOST_OUTPUTS_FOR_FULL_METRIC = 4096


@dataclass(frozen=True)
class OutputMetric:
    """The matrix `M` by which an error `e` in one row of an op's outputs costs `e M eᵀ`."""

    scales: Any
    """The square root of its diagonal, which broadcasts against `[groups, features, outputs]`."""
    factor: tf.Tensor | None = None
    """`L` with `M = L Lᵀ`, as `[groups, outputs, outputs]`, or None if `M` is diagonal."""

    def applied_to(self, matrices: tf.Tensor) -> tf.Tensor:
        """Return matrices whose plain sum of squares is the cost of these."""
        return matrices * self.scales if self.factor is None else matrices @ self.factor


@dataclass
class _GradientSums:
    """Sums over all rows, for ops that share their input and therefore their row weights."""

    rows: int = 0
    norms: float = 0
    squared_norms: float = 0
    products: dict[str, Any] = field(default_factory=dict)
    """For each kernel, the sum of `gᵀg / ‖g‖`, or only its diagonal as `[groups, 1, outputs]`."""
    places: list[int] = field(default_factory=list)
    """Where each batch's norms are on disk."""


class Importance:
    """The row weights and metrics of a dense model on fixed batches, measured once for each op."""

    def __init__(self, task: Task) -> None:
        self._task, self._norms = task, DiskList()
        self._sums: dict[ParallelOps, _GradientSums] = {}

    def measure(
        self, layer_pass: SequentialPass, batches: int, full: Collection[str], progress: Progress
    ) -> None:
        """Run the backward pass for any ops that are new. The kernels `full` get a full metric."""
        new = {ops: _GradientSums() for ops in layer_pass.order if ops not in self._sums}
        if not new:
            return
        progress.begin("Taking gradients")
        directions = RandomDirections(self._task)
        for done, gradients in enumerate(layer_pass.output_gradients(directions), start=1):
            for ops, sums in new.items():
                if all(op.kernel in gradients for op in ops):
                    self._add(sums, {op.kernel: gradients[op.kernel] for op in ops}, full)
            progress.update(min(done, batches), batches)
        self._sums |= new

    def knows(self, ops: ParallelOps) -> bool:
        """Whether `ops` have been measured, and the model's output has a gradient to them."""
        return ops in self._sums and 0 < self._sums[ops].norms < math.inf

    def row_weights(self, ops: ParallelOps) -> Iterator[Any]:
        """Yield, for each batch, the weight of each row that reaches `ops`.

        A weight follows the gradient's norm. With its square, a few rows would decide everything.
        Where the rows that count are still few, all rows get enough weight to stand in for more.
        """
        sums = self._sums[ops]
        wanted = min(ops[0].form.features, _ENOUGH_EFFECTIVE_ROWS)
        # Adding `least` to every weight multiplies the effective rows by up to (1 + least)².
        least = max(math.sqrt(wanted * sums.squared_norms) / sums.norms - 1, _LEAST_ROW_WEIGHT)
        for place in sums.places:
            yield self._norms[place] * (sums.rows / sums.norms) + least

    def metric(self, ops: ParallelOps, kernel: str, gain: Any, variances: Any) -> OutputMetric:
        """Return the metric of one of `ops`, whose outputs the model multiplies by `gain`.

        `variances` are those of the outputs before that, up to a common factor.
        """
        sums = self._sums[ops]
        products = sums.products[kernel] * (sums.norms / sums.rows**2)
        is_full = products.shape[1] > 1
        diagonal = tf.linalg.diag_part(products)[:, None] if is_full else products
        floor = _floor(diagonal, tf.cast(variances * tf.square(gain), diagonal.dtype))
        scales = tf.cast(tf.sqrt((1 - _IDENTITY_SHARE) * diagonal + floor), gain.dtype) * gain
        if not is_full or not tf.reduce_all(floor > 0):
            return OutputMetric(scales)
        blended = (1 - _IDENTITY_SHARE) * products + tf.linalg.diag(floor[:, 0])
        factor = tf.cast(tf.linalg.cholesky(blended), gain.dtype)
        return OutputMetric(scales, factor * tf.reshape(gain, [-1, 1]))

    def close(self) -> None:
        self._norms.close()

    def _add(
        self, sums: _GradientSums, gradients: dict[str, tf.Tensor], full: Collection[str]
    ) -> None:
        norms = _row_norms(list(gradients.values()))
        sums.rows += len(norms)
        sums.norms += float(tf.reduce_sum(norms))
        sums.squared_norms += float(tf.reduce_sum(tf.square(tf.cast(norms, tf.float64))))
        sums.places.append(len(self._norms))
        self._norms.append(norms.numpy())
        for kernel, gradient in gradients.items():
            scaled = gradient * tf.math.divide_no_nan(1.0, tf.sqrt(norms))[:, None]
            if kernel in full and gradient.shape[2] <= _MOST_OUTPUTS_FOR_FULL_METRIC:
                products = tf.matmul(scaled, scaled, transpose_a=True)
            else:
                products = tf.reduce_sum(tf.square(scaled), axis=1, keepdims=True)
            sums.products[kernel] = sums.products.get(kernel, 0.0) + products


def _floor(diagonal: tf.Tensor, variances: tf.Tensor) -> tf.Tensor:
    """Return the importance that each output keeps whatever its gradient, shaped like `diagonal`.

    It is a share of the mean, but less for an output that is larger than the others. Otherwise, a
    fused kernel with a large query and a small value would spend all its weights on the query.
    """
    mean = tf.reduce_mean(diagonal)
    by_size = tf.math.divide_no_nan(tf.reduce_mean(diagonal * variances), variances)
    by_size += tf.zeros_like(diagonal)
    return _IDENTITY_SHARE * tf.where(by_size > 0, tf.minimum(by_size, mean), mean)


def _row_norms(gradients: Sequence[tf.Tensor]) -> tf.Tensor:
    """Return one norm for each row, over several tensors of `[groups, rows, outputs]`."""
    return tf.sqrt(tf.add_n([tf.reduce_sum(tf.square(g), [0, 2]) for g in gradients]))
