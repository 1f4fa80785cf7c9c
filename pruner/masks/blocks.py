"""From weights to a score per block, and from kept blocks back to weights."""

import math

import numpy as np
import tensorflow as tf

from pruner.errors import PrunerError
from pruner.masks import host
from pruner.masks.arrays import bits, is_on_host, on_device_of, on_host
from pruner.ops import expand_tensor
from pruner.ops.dispatch import fused
from pruner.ops.pooling import Pooling, reduce_blocks, wide_type
from pruner.ops.shapes import sizes_of
from pruner.weights.layout import CANONICAL, Grid, axes_in_order, view_shape

_MOST_SELECTED_AXES = 8  # The limit of `tf.where`.
_NOT_FINITE = "{} holds NaN or infinity, so it cannot be pruned"


def score_blocks(weights: tf.Tensor, grid: Grid, pooling: Pooling, name: str) -> tf.Tensor:
    """Pool magnitudes into scores of `grid.shape`, in at least float32.

    Blocks of one weight keep its type, which holds their scores exactly in less memory.
    """
    with on_device_of(weights):
        scores = _score(weights, layout=grid.layout, block=grid.block, pooling=pooling)
        if not tf.executing_eagerly():
            return tf.debugging.check_numerics(scores, _NOT_FINITE.format(name))
        if is_on_host(scores):
            check_finite(host.highest(on_host(scores)), name)
        elif not tf.reduce_all(tf.math.is_finite(scores)):
            raise PrunerError(_NOT_FINITE.format(name))
    return scores


def check_finite(highest_score: float, name: str) -> None:
    if not math.isfinite(highest_score):
        raise PrunerError(_NOT_FINITE.format(name))


def expand_blocks(kept: tf.Tensor, weights: tf.Tensor, grid: Grid) -> tf.Tensor:
    """Turn a flag per block into a mask in the shape of `weights`."""
    with on_device_of(weights):
        return _expand(kept, weights, layout=grid.layout, block=grid.block)


def zero_blocks(kept: tf.Tensor, weights: tf.Tensor, grid: Grid) -> tf.Tensor:
    """Return `weights` with +0.0 in each removed block, and the same bits in each kept one."""
    with on_device_of(weights):
        return _zero(kept, weights, layout=grid.layout, block=grid.block)


def to_view(x: tf.Tensor, layout: str, letters: str = CANONICAL) -> tf.Tensor:
    """Rearrange a weight into three axes: by default `[positions, inputs, outputs]`."""
    grouped = _transpose(x, axes_in_order(layout, letters))
    return tf.reshape(grouped, view_shape(sizes_of(x), layout, letters))


def from_view(view: tf.Tensor, like: tf.Tensor, layout: str, letters: str = CANONICAL) -> tf.Tensor:
    """The inverse of `to_view`, giving the shape of `like`."""
    axes, shape = axes_in_order(layout, letters), sizes_of(like)
    return _transpose(tf.reshape(view, [shape[axis] for axis in axes]), np.argsort(axes).tolist())


@fused
def _score(
    weights: tf.Tensor, *, layout: str, block: tuple[int, ...], pooling: Pooling
) -> tf.Tensor:
    letters = _storage_order(layout)
    # Summing in the canonical order of axes gives every layout the same bits.
    dims = {letters.index(letter): dim for letter, dim in zip(CANONICAL, block, strict=True)}
    pooled = reduce_blocks(to_view(weights, layout, letters), dims, pooling, magnitudes=True)
    scores = pooled if math.prod(block) == 1 else tf.cast(pooled, wide_type(weights.dtype))
    return _transpose(scores, list(dims))


@fused
def _expand(
    kept: tf.Tensor, weights: tf.Tensor, *, layout: str, block: tuple[int, ...]
) -> tf.Tensor:
    letters = _storage_order(layout)
    axes = [CANONICAL.index(letter) for letter in letters]
    mask = expand_tensor(_transpose(kept, axes), [block[axis] for axis in axes])
    mask = tf.slice(mask, [0, 0, 0], view_shape(sizes_of(weights), layout, letters))
    return from_view(mask, weights, layout, letters)


@fused
def _zero(kept: tf.Tensor, weights: tf.Tensor, *, layout: str, block: tuple[int, ...]) -> tf.Tensor:
    # Selecting floats could pass half precision through float32 and flush denormals.
    mask = _expand(kept, weights, layout=layout, block=block)
    raw = bits(weights)
    zero = tf.zeros([], raw.dtype)
    if len(layout) > _MOST_SELECTED_AXES:
        flat = tf.where(tf.reshape(mask, [-1]), tf.reshape(raw, [-1]), zero)
        return tf.bitcast(tf.reshape(flat, tf.shape(raw)), weights.dtype)
    return tf.bitcast(tf.where(mask, raw, zero), weights.dtype)


def _storage_order(layout: str) -> str:
    """Return the letters in their stored order, so that only the blocks need to be transposed."""
    return "".join(sorted(CANONICAL, key=layout.find))


def _transpose(x: tf.Tensor, axes: list[int]) -> tf.Tensor:
    return x if axes == sorted(axes) else tf.transpose(x, axes)
