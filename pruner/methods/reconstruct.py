"""Chooses blocks and refits the kept weights, so that each layer's output stays close."""

import math
from typing import Any

import tensorflow as tf

from pruner.masks import expand_blocks, select_blocks, zero_blocks
from pruner.masks.targets import score_target
from pruner.methods.calibration.layerwise import Choice, Layer, prune_layerwise
from pruner.methods.calibration.numbers import narrowed, widened
from pruner.methods.calibration.sharing import calibrated_shares
from pruner.methods.calibration.solver import LeastSquares
from pruner.methods.calibration.statistics import Moments
from pruner.methods.job import CalibratedJob
from pruner.methods.outcome import Outcome
from pruner.recipes.options import MaskOptions


def prune(job: CalibratedJob) -> Outcome:
    return prune_layerwise(job, calibrated_shares(job), _choose)


def _choose(layer: Layer) -> Choice:
    form, kernel, grid = layer.form, layer.kernel, layer.target.grid
    moments = layer.observed.moments
    moments = moments if layer.has_free_bias else moments.about_zero()
    dense = form.matrices(widened(kernel))
    if layer.target.options.threshold is None:
        threshold, (kept, start) = None, _search(layer, moments, dense)
        problem = LeastSquares.damped(moments, dense, moments.unexplained(start))
    else:
        (kept, threshold), start = layer.select(layer.weighted()), dense
        problem = LeastSquares.damped(moments, dense)
    mask = form.matrices(expand_blocks(kept, kernel, grid))
    fitted = narrowed(form.kernel(problem.refit(start, mask), kernel), kernel.dtype)
    return Choice("reconstruct", kept, threshold, zero_blocks(kept, fitted, grid))


def _search(layer: Layer, moments: Moments, dense: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Return the kept blocks, and matrices with only those that fit `moments` well."""
    target, form, kept = layer.target, layer.form, None

    def project(matrices: tf.Tensor, ramp: float) -> tf.Tensor:
        nonlocal kept
        proposal = form.kernel(matrices, layer.kernel)
        kept = _on_the_way(score_target(target, proposal), target.options, layer.share, ramp)
        return form.matrices(zero_blocks(kept, proposal, target.grid))

    matrices = LeastSquares.damped(moments, dense).search(dense, project)
    return kept, matrices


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
