"""Chooses the blocks of a calibrated kernel, always through the engine's `select_blocks`."""

import math
from typing import Any

import tensorflow as tf

from pruner.masks import expand_blocks, select_blocks, zero_blocks
from pruner.methods.calibration.observation import widened
from pruner.methods.calibration.solver import LeastSquares
from pruner.methods.calibration.statistics import Moments
from pruner.methods.magnitude import score_target
from pruner.models.linear import LinearForm
from pruner.recipes.options import MaskOptions
from pruner.recipes.plan import Target


def weighted(kernel: tf.Tensor, form: LinearForm, mean_squares: tf.Tensor) -> tf.Tensor:
    """Each weight times the size of its input: Wanda's score (Sun et al., arXiv 2306.11695)."""
    matrices = form.matrices(widened(kernel))
    return form.kernel(matrices * tf.cast(tf.sqrt(mean_squares), matrices.dtype), kernel)


def reconstruct(
    target: Target, share: Any, kernel: tf.Tensor, form: LinearForm, moments: Moments
) -> tuple[tf.Tensor, tf.Tensor]:
    """Return the kept blocks, and the kernel that fits `moments` best with only those."""
    dense = form.matrices(widened(kernel))
    kept = None

    def project(matrices: tf.Tensor, ramp: float) -> tf.Tensor:
        nonlocal kept
        proposal = form.kernel(matrices, kernel)
        kept = _on_the_way(score_target(target, proposal), target.options, share, ramp)
        return form.matrices(zero_blocks(kept, proposal, target.grid))

    start = LeastSquares.damped(moments, dense).search(dense, project)
    problem = LeastSquares.damped(moments, dense, moments.unexplained(start))
    return kept, refit(target, kept, kernel, form, problem, start)


def refit(
    target: Target,
    kept: tf.Tensor,
    kernel: tf.Tensor,
    form: LinearForm,
    problem: LeastSquares,
    start: tf.Tensor,
) -> tf.Tensor:
    """The best kernel that has only the `kept` blocks, in the type of `kernel`."""
    mask = form.matrices(expand_blocks(kept, kernel, target.grid))
    fitted = narrowed(form.kernel(problem.refit(start, mask), kernel), kernel.dtype)
    return zero_blocks(kept, fitted, target.grid)


def narrowed(values: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
    largest = float(dtype.max)
    return tf.cast(tf.clip_by_value(values, -largest, largest), dtype)


def _on_the_way(scores: tf.Tensor, options: MaskOptions, share: Any, ramp: float) -> tf.Tensor:
    """Remove `ramp` of the blocks that the options would."""
    if not options.pattern:
        return select_blocks(scores, options, ramp * share)
    kept = select_blocks(scores, options)
    if ramp == 1:
        return kept
    losers = 1 - int(tf.math.count_nonzero(kept)) / scores.shape.num_elements()
    protected = tf.where(kept, tf.constant(math.inf, scores.dtype), scores)
    return select_blocks(protected, MaskOptions(sparsity=ramp * losers))
