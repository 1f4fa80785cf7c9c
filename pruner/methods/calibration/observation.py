"""Gathers the statistics of what a stage's layers see."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from pruner.errors import PrunerError
from pruner.methods.calibration.numbers import widened
from pruner.methods.calibration.statistics import Moments
from pruner.methods.context import CalibrationContext, Context
from pruner.models.linear import LinearForm
from pruner.models.protocol import LayerInputs, LinearOp, ParallelOps, SequentialPass

MOST_FEATURES = 16_384
"""A layer's statistics grow with the square of its inputs: 1 GiB a matrix at this size."""


_FEWEST_ROWS, _MOST_FEATURES_A_ROW = 8, 64
_LEAST_GAIN = 0.1  # of the usual one; an output below it is not asked to make up for a skip


@dataclass(frozen=True)
class Observed:
    """A layer's input in the pruned model, and the output that would match the dense model."""

    moments: Moments
    energies: tf.Tensor
    """Each dense output's sum of squares: with its bias, and with a skip that has no gain."""
    gain: Any
    """How much an error in each output counts: usually what the model multiplies it by."""

    def for_fit(self, has_free_bias: bool) -> Moments:
        return self.moments if has_free_bias else self.moments.about_zero()

    def relative_error(self, matrices: tf.Tensor, shift: Any = 0.0) -> float | None:
        error, energy = self.moments.squared_error(matrices, shift), tf.reduce_sum(self.energies)
        return math.sqrt(error / float(energy)) if energy else None

    def mean_energy(self) -> float:
        """The mean square of the dense outputs as the model goes on to use them, or else 1."""
        energy = tf.reduce_sum(self.energies * tf.square(tf.cast(self.gain, tf.float64)))
        return float(energy) / self.moments.count or 1.0


class Observer:
    """Goes through a walk's kernels. Between two of them, the caller may change the first."""

    def __init__(self, context: CalibrationContext, walk: SequentialPass) -> None:
        self._context, self._walk = context, walk
        self._stages, self._obstacles = affordable_stages(walk)
        self._sizes = {info.name: info.size for info in context.plan.tensors}
        self._starved: dict[str, str] = {}
        self._distinct_share = context.distinct_share  # Now, while nothing else reads the batches.

    def __iter__(self) -> Iterator[tuple[str, tuple[LinearOp, Observed] | str]]:
        """Yield each kernel's name with what it sees, or with the reason why that is not known."""
        # These go first, so that the layers after them can make up for them.
        yield from self._obstacles.items()
        context, done = self._context, self._size_of(self._obstacles)
        total = done + sum(self._size_of(site.kernel for site in stage) for stage in self._stages)
        for stage in self._stages:
            size = self._size_of(site.kernel for site in stage)
            batches = self._counting(self._walk.observe(stage), done, size, total)
            for site, observed in _gather(context, stage, batches).items():
                if reason := _too_poor(observed.moments, site.form, self._distinct_share):
                    self._starved[site.kernel] = reason
                yield site.kernel, reason or (site, observed)
            done += size
            context.progress.update(done, total)
        context.progress.update(total, total)

    def warnings(self) -> list[str]:
        reached = [site.kernel for stage in self._stages for site in stage]
        if not reached:
            return ["no layer can be calibrated; all are pruned by magnitude"]
        if 2 * self._size_of(self._starved) < self._size_of(reached):
            return []
        name, reason = next(iter(self._starved.items()))
        return [
            f"the calibration data is too scarce or too uniform to fit on ({name}: {reason}), so "
            f"{len(self._starved)} of {len(reached)} layers are pruned by magnitude; "
            "give a few hundred different samples"
        ]

    def _counting(
        self, batches: Iterable[tuple[LayerInputs, LayerInputs]], done: int, size: int, total: int
    ) -> Iterator[tuple[LayerInputs, LayerInputs]]:
        for number, batch in enumerate(batches, start=1):
            yield batch
            # Gathering is about half of the work.
            share = min(number / len(self._context.batches), 1)  # A model may split its batches.
            self._context.progress.update(done + int(size * share) // 2, total)

    def _size_of(self, names: Iterable[str]) -> int:
        return sum(self._sizes[name] for name in names)


def affordable_stages(walk: SequentialPass) -> tuple[list[ParallelOps], dict[str, str]]:
    """The stages whose statistics fit in memory, and why each other kernel has none."""
    stages, obstacles = [], dict(walk.obstacles)
    for stage in walk.order:
        form = stage[0].form
        if form.groups * form.features**2 <= MOST_FEATURES**2:
            stages.append(stage)
        else:
            reason = f"{form.groups * form.features:,} inputs are too many to calibrate"
            obstacles |= {site.kernel: reason for site in stage}
    return stages, obstacles


def mean_squares(walk: SequentialPass, stage: ParallelOps) -> tf.Tensor | None:
    """Of each dense input of `stage`, as `[groups, features, 1]`: far cheaper than moments."""
    form, total, count = stage[0].form, 0.0, 0
    for dense, _ in walk.observe(stage):
        for inputs in dense.inputs:
            for piece in form.pieces(inputs):
                rows = form.rows(widened(inputs[piece]))
                total += tf.cast(tf.reduce_sum(tf.square(rows), axis=1), tf.float64)
                count += rows.shape[1]
    _check_finite(stage, tf.math.is_finite(tf.reduce_sum(total)))
    return tf.expand_dims(total / count, -1) if count else None


def weighted(kernel: tf.Tensor, form: LinearForm, mean_squares: tf.Tensor) -> tf.Tensor:
    """Each weight times the size of its input: Wanda's score."""
    matrices = form.matrices(widened(kernel))
    return form.kernel(matrices * tf.cast(tf.sqrt(mean_squares), matrices.dtype), kernel)


def _gather(
    context: Context, stage: ParallelOps, batches: Iterable[tuple[LayerInputs, LayerInputs]]
) -> dict[LinearOp, Observed]:
    kernels = [site.form.matrices(widened(context.tensor(site.kernel))) for site in stage]
    joined = tf.concat(kernels, axis=2)
    biases = tf.concat(
        [_bias_row(context, *pair) for pair in zip(stage, kernels, strict=True)], axis=2
    )
    moments, energies, gain = Moments(), tf.zeros(joined.shape[2], tf.float64), 1.0

    def examples() -> Iterator[tuple[tf.Tensor, tf.Tensor]]:
        nonlocal energies, gain
        for dense, pruned in batches:
            if dense.gain is not None:
                gain = tf.reshape(tf.cast(dense.gain, joined.dtype), [-1])
            for x, y, full in _examples(stage[0].form, joined, dense, pruned, gain):
                energies += tf.cast(tf.reduce_sum(tf.square(full + biases), [0, 1]), tf.float64)
                yield x, y

    moments.add_all(examples())
    if not moments.count:
        return dict.fromkeys(stage, Observed(moments, energies, gain))
    _check_finite(stage, moments.is_finite())

    observed, start = {}, 0
    for site, kernel in zip(stage, kernels, strict=True):
        stop = start + kernel.shape[2]
        own = moments.columns(start, stop)
        evened = gain if site.parts == 1 else _evening_gain(own, site.parts)
        observed[site] = Observed(own, energies[start:stop], evened)
        start = stop
    return observed


def _evening_gain(moments: Moments, parts: int) -> tf.Tensor:
    """Fused outputs differ in scale, and the smaller would otherwise lose most of the blocks."""
    spreads = tf.sqrt(tf.reduce_mean(tf.reshape(moments.yy, [parts, -1]), axis=1))
    gains = tf.math.divide_no_nan(tf.reduce_mean(spreads), spreads)
    return tf.repeat(gains, moments.yy.shape[-1] // parts)


def _too_poor(moments: Moments, form: LinearForm, distinct_share: float) -> str | None:
    rows = round(moments.count * distinct_share)
    if not moments.count:
        return "no sample reaches it"
    if rows < max(_FEWEST_ROWS, form.features / _MOST_FEATURES_A_ROW):
        return f"it sees too few different rows, {rows} for {form.features:,} inputs"
    return "its input is the same for every sample" if moments.is_constant() else None


def _bias_row(context: Context, site: LinearOp, matrices: tf.Tensor) -> tf.Tensor:
    zeros = tf.zeros_like(matrices[:, :1])
    if site.bias is None:
        return zeros
    return tf.reshape(tf.cast(context.tensor(site.bias), zeros.dtype), zeros.shape)


def _examples(
    form: LinearForm, kernels: tf.Tensor, dense: LayerInputs, pruned: LayerInputs, gain: Any
) -> Iterator[tuple[tf.Tensor, tf.Tensor, tf.Tensor]]:
    """Yield the pruned model's rows, their targets, and the dense output without its bias."""
    for dense_input, pruned_input in zip(dense.inputs, pruned.inputs, strict=True):
        for piece in form.pieces(dense_input):
            x = dense_x = form.rows(tf.cast(dense_input[piece], kernels.dtype))
            if pruned is not dense:
                x = form.rows(tf.cast(pruned_input[piece], kernels.dtype))
            y = full = dense_x @ kernels
            if dense.skip is not None and tf.size(dense.skip[piece]) == tf.size(y):
                # The sum is what must stay, so the layer also makes up for the other term's error.
                dense_skip, pruned_skip = (
                    tf.reshape(tf.cast(skip[piece], y.dtype), y.shape)
                    for skip in (dense.skip, pruned.skip)
                    if skip is not None
                )
                if dense.gain is None:
                    full = y + dense_skip
                    y = full - pruned_skip
                else:
                    y += (dense_skip - pruned_skip) * _reciprocal(gain)
            yield x, y, full


def _reciprocal(gain: tf.Tensor) -> tf.Tensor:
    squares = tf.square(gain)
    return tf.math.divide_no_nan(gain, squares + _LEAST_GAIN**2 * tf.reduce_mean(squares))


def _check_finite(stage: ParallelOps, is_finite: object) -> None:
    if not is_finite:
        raise PrunerError(
            f"on the calibration data, the input of {stage[0].kernel} overflows or holds NaN; "
            "check that the data is scaled as it was in training"
        )
