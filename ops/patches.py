"""Volume patches and their adjoint."""

import math
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from pruner.ops._arguments import as_tensor
from pruner.ops._windows import Sizes, Windows, patches_shape, read_windows


def _voxels(lengths: Sequence[int], windows: Windows) -> tf.Tensor:
    index, inside = tf.zeros([], tf.int64), tf.ones([], tf.bool)
    for axis, (window, length) in enumerate(zip(windows, lengths, strict=True)):
        starts = tf.range(window.count(length), dtype=tf.int64) * window.stride
        taps = starts[:, None] + tf.range(window.size, dtype=tf.int64) * window.rate
        shape = [1] * 6
        shape[axis], shape[axis + 3] = taps.shape
        taps = tf.reshape(taps - window.overhang(length) // 2, shape)
        index, inside = index * length + taps, inside & (taps >= 0) & (taps < length)
    return tf.reshape(tf.where(inside, index, math.prod(lengths)), [-1])


def extract_volume_patches(
    x: Any, ksizes: Sizes, strides: Sizes, padding: str, rates: Sizes = 1
) -> tf.Tensor:
    op = "extract_volume_patches"
    x = as_tensor(op, "x", x)
    windows = read_windows(op, ksizes, strides, padding, rates)
    shape = patches_shape(op, x.shape, windows)
    batch, *lengths, channels = x.shape
    flat = tf.pad(tf.reshape(x, [batch, math.prod(lengths), channels]), [[0, 0], [0, 1], [0, 0]])
    return tf.reshape(tf.gather(flat, _voxels(lengths, windows), axis=1), shape)


def fold_volume_patches(
    patches: Any,
    output_shape: Any,
    ksizes: Sizes,
    strides: Sizes,
    padding: str,
    rates: Sizes = 1,
    reduce: str = "sum",
) -> tf.Tensor:
    op = "fold_volume_patches"
    patches = as_tensor(op, "patches", patches)
    batch, *lengths, channels = output_shape
    voxels = _voxels(lengths, read_windows(op, ksizes, strides, padding, rates))
    values = tf.transpose(tf.reshape(patches, [batch, -1, channels]), [1, 0, 2])
    add = tf.math.unsorted_segment_mean if reduce == "mean" else tf.math.unsorted_segment_sum
    volume = add(values, voxels, math.prod(lengths) + 1)[:-1]
    return tf.reshape(tf.transpose(volume, [1, 0, 2]), output_shape)
