"""Gathers the statistics of what a stage's layers see."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from pruner.errors import PrunerError
from pruner.methods.calibration.numbers import widened
from pruner.methods.calibration.statistics import Moments
from pruner.methods.job import Job
from pruner.models.linear import LinearForm
from pruner.models.protocol import Seen, Site, Stage, Walk

MOST_FEATURES = 16_384
"""A layer's statistics grow with the square of its inputs: 1 GiB a matrix at this size."""


@dataclass(frozen=True)
class Observed:
    """A layer's input in the pruned model, and the output that would match the dense model."""

    moments: Moments
    energy: float
    """The sum of squares of the dense output, with its bias and any skip connection."""

    def relative_error(self, matrices: tf.Tensor, shift: Any = 0.0) -> float | None:
        error = self.moments.squared_error(matrices, shift)
        return math.sqrt(error / self.energy) if self.energy else None


def affordable_stages(walk: Walk) -> tuple[list[Stage], dict[str, str]]:
    """The stages whose statistics fit in memory, and why each other kernel has none."""
    stages, obstacles = [], dict(walk.obstacles)
    for stage in walk.stages:
        form = stage[0].form
        if form.groups * form.features**2 <= MOST_FEATURES**2:
            stages.append(stage)
        else:
            reason = f"{form.groups * form.features:,} inputs are too many to calibrate"
            obstacles |= {site.kernel: reason for site in stage}
    return stages, obstacles


def observe(
    job: Job, walk: Walk, stage: Stage, on_batch: Callable[[int], None]
) -> dict[Site, Observed]:
    """Gather what the sites of `stage` need, telling how many batches are done."""
    kernels = [site.form.matrices(widened(job.tensor(site.kernel))) for site in stage]
    joined = tf.concat(kernels, axis=2)
    biases = tf.concat([_bias_row(job, *pair) for pair in zip(stage, kernels, strict=True)], axis=2)
    moments, energies = Moments(), tf.zeros(joined.shape[2], tf.float64)
    for done, (dense, pruned) in enumerate(walk.observe(stage), start=1):
        for x, y, full in _examples(stage[0].form, joined, dense, pruned):
            moments.add(x, y)
            energies += tf.cast(tf.reduce_sum(tf.square(full + biases), [0, 1]), tf.float64)
        on_batch(done)
    _check_usable(stage, moments.count and moments.is_finite())

    observed, start = {}, 0
    for site, kernel in zip(stage, kernels, strict=True):
        stop = start + kernel.shape[2]
        energy = float(tf.reduce_sum(energies[start:stop]))
        observed[site], start = Observed(moments.columns(start, stop), energy), stop
    return observed


def mean_squares(walk: Walk, stage: Stage) -> tf.Tensor:
    """Of each dense input of `stage`, as `[groups, features, 1]`: far cheaper than moments."""
    form, total, count = stage[0].form, 0.0, 0
    for dense, _ in walk.observe(stage):
        for inputs in dense.inputs:
            for piece in form.pieces(inputs):
                rows = form.rows(widened(inputs[piece]))
                total += tf.cast(tf.reduce_sum(tf.square(rows), axis=1), tf.float64)
                count += rows.shape[1]
    _check_usable(stage, count and tf.math.is_finite(tf.reduce_sum(total)))
    return tf.expand_dims(total / count, -1)


def weighted(kernel: tf.Tensor, form: LinearForm, mean_squares: tf.Tensor) -> tf.Tensor:
    """Each weight times the size of its input: Wanda's score."""
    matrices = form.matrices(widened(kernel))
    return form.kernel(matrices * tf.cast(tf.sqrt(mean_squares), matrices.dtype), kernel)


def _bias_row(job: Job, site: Site, matrices: tf.Tensor) -> tf.Tensor:
    zeros = tf.zeros_like(matrices[:, :1])
    if site.bias is None:
        return zeros
    return tf.reshape(tf.cast(job.tensor(site.bias), zeros.dtype), zeros.shape)


def _examples(
    form: LinearForm, kernels: tf.Tensor, dense: Seen, pruned: Seen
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
                full = y + dense_skip
                y = full - pruned_skip
            yield x, y, full


def _check_usable(stage: Stage, usable: object) -> None:
    if not usable:
        raise PrunerError(
            f"on the calibration data, the input of {stage[0].kernel} is empty, overflows or "
            "holds NaN; check that the data is scaled as it was in training"
        )
