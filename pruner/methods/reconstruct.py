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
from pruner.methods.context import CalibrationContext
from pruner.methods.outcome import Outcome
from pruner.recipes.options import MaskOptions

_NO_BETTER = "only masked: a refit was no better"


def prune(context: CalibrationContext) -> Outcome:
    return prune_layerwise(context, calibrated_shares(context), choose)


def choose(layer: Layer) -> Choice:
    form, kernel, grid = layer.form, layer.kernel, layer.target.grid
    moments, dense = layer.observed.for_fit(layer.has_free_bias), form.matrices(widened(kernel))
    if layer.target.options.threshold is None:
        threshold, (kept, start) = None, _search(layer, moments, dense)
        problem = LeastSquares.damped(moments, dense, moments.unexplained(start))
        plain = Choice("magnitude", *layer.select(kernel), note=_NO_BETTER)
    else:
        (kept, threshold), start = layer.select(layer.weighted()), dense
        problem = LeastSquares.damped(moments, dense)
        plain = Choice("wanda", kept, threshold, note=_NO_BETTER)
    mask = form.matrices(expand_blocks(kept, kernel, grid))
    fitted = narrowed(form.kernel(problem.refit(start, mask), kernel), kernel.dtype)
    refit = Choice("reconstruct", kept, threshold, zero_blocks(kept, fitted, grid))
    gain = layer.observed.gain
    errors = [moments.unexplained_sum(layer.matrices(own), gain) for own in (refit, plain)]
    return refit if errors[0] <= errors[1] else plain


def _search(layer: Layer, moments: Moments, dense: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Return the kept blocks, and matrices with only those that fit `moments` well."""
    target, form, gain, kept = layer.target, layer.form, layer.observed.gain, None

    def project(matrices: tf.Tensor, ramp: float) -> tf.Tensor:
        nonlocal kept
        proposal = form.kernel(matrices, layer.kernel)
        weighed = proposal if isinstance(gain, float) else form.kernel(matrices * gain, proposal)
        kept = _on_the_way(score_target(target, weighed), target.options, layer.share, ramp)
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
