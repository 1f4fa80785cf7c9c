"""Layer-wise reconstruction: chooses a layer's blocks and refits the weights that stay.

The aim is that the pruned layer's output stays close to the dense one's on the calibration samples.
"""

import math
from functools import partial
from typing import Any

import tensorflow as tf

from pruner.masks import expand_blocks, select_blocks, zero_blocks
from pruner.masks.targets import score_target
from pruner.methods.calibration.allocation import allocate_by_wanda_scores
from pruner.methods.calibration.dtypes import narrowed, widened
from pruner.methods.calibration.layerwise import Choice, Layer, prune_layerwise
from pruner.methods.calibration.moments import Moments
from pruner.methods.calibration.solver import LeastSquares, noise_after
from pruner.methods.context import ENOUGH_PHOTOGRAPHS, CalibrationContext
from pruner.methods.outcome import Outcome
from pruner.recipes.options import MaskOptions
from pruner.recipes.plan import Plan

_NO_BETTER = "only masked: a refit was no better"


def prune(context: CalibrationContext[Plan]) -> Outcome:
    """Choose each layer's mask by ADMM, and refit its kept weights and bias by least squares."""
    # Much of the error that a layer inherits is particular to each photograph. A fit that makes up
    # for all of it on a few of them learns those by heart, and does worse on all others.
    compensation = min(context.photographs / ENOUGH_PHOTOGRAPHS, 1) if context.photographs else 1
    choose = partial(_choose, compensation=compensation)
    return prune_layerwise(context, allocate_by_wanda_scores(context), choose, weighted=True)


def _choose(layer: Layer, compensation: float) -> Choice:
    """Return the mask with its refitted kernel, or a plain mask if that has the lower error.

    `compensation` is the share of the earlier layers' error that the fit tries to make up for.
    """
    form, kernel, grid = layer.form, layer.kernel, layer.target.grid
    moments, dense = layer.statistics.for_fit(layer.has_free_bias), form.matrices(widened(kernel))
    if compensation < 1:
        moments = moments.blended_with(dense, compensation)
    if layer.target.options.threshold is None:
        threshold, (kept, start) = None, _search_for_mask(layer, moments, dense)
        problem = LeastSquares.damped(moments, dense, noise_after(moments, start))
        plain = Choice("magnitude", *layer.select(kernel), note=_NO_BETTER)
    else:
        (kept, threshold), start = layer.select(layer.wanda_scores()), dense
        problem = LeastSquares.damped(moments, dense)
        plain = Choice("wanda", kept, threshold, note=_NO_BETTER)
    mask = form.matrices(expand_blocks(kept, kernel, grid))
    fitted = narrowed(form.kernel(problem.refit(start, mask), kernel), kernel.dtype)
    refit = Choice("reconstruct", kept, threshold, zero_blocks(kept, fitted, grid))

    def error(choice: Choice) -> float:
        return moments.unexplained_sum(layer.matrices(choice), layer.statistics.metric.scales)

    return refit if error(refit) <= error(plain) else plain


def _search_for_mask(
    layer: Layer, moments: Moments, dense: tf.Tensor
) -> tuple[tf.Tensor, tf.Tensor]:
    """Run ADMM. Return the kept blocks, and matrices with only those blocks that fit well."""
    target, form, scales, kept = layer.target, layer.form, layer.statistics.metric.scales, None

    def project(matrices: tf.Tensor, ramp: float) -> tf.Tensor:
        nonlocal kept
        proposal = form.kernel(matrices, layer.kernel)
        weighted = form.kernel(matrices * scales, proposal)
        kept = _select_partly(score_target(target, weighted), target.options, layer.sparsity, ramp)
        return form.matrices(zero_blocks(kept, proposal, target.grid))

    matrices = LeastSquares.damped(moments, dense).admm(dense, project)
    return kept, matrices


def _select_partly(
    scores: tf.Tensor, options: MaskOptions, sparsity: Any, ramp: float
) -> tf.Tensor:
    """Return the kept blocks when only the share `ramp` of those that must go is removed."""
    if not options.pattern:
        return select_blocks(scores, options, ramp * sparsity)
    kept = select_blocks(scores, options)
    if ramp == 1:
        return kept
    final_sparsity = 1 - int(tf.math.count_nonzero(kept)) / scores.shape.num_elements()
    protected = tf.where(kept, tf.constant(math.inf, scores.dtype), scores)
    return select_blocks(protected, MaskOptions(sparsity=ramp * final_sparsity))
