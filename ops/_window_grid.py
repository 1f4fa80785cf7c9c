"""The windows that cover a volume: where each lies, what it holds and how much it weighs."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from pruner.ops._arguments import from_numpy
from pruner.ops._internals import dynamic_slice, tracing_for_xla
from pruner.ops.shapes import Size, as_sizes, known
from pruner.ops.windows import Windows

# The Gaussian's standard deviation as a share of the window, as in MONAI. On one axis it falls
# to no less than exp(-8), so the product for a corner is far from underflow in float32.
_SIGMA = 0.125


@dataclass(frozen=True)
class Axis:
    """Windows along one axis. The last ends at the edge, and a short axis lies in the middle."""

    length: Size
    size: int
    stride: int

    @property
    def extent(self) -> Size:
        """How much of a window is volume and not padding."""
        return _smaller(self.length, self.size)

    @property
    def padding(self) -> tuple[Size, Size]:
        missing = self.size - self.extent
        return missing // 2, missing - missing // 2

    @property
    def count(self) -> Size:
        return (self.length - self.extent + self.stride - 1) // self.stride + 1

    def start(self, step: Size) -> Size:
        return _smaller(step * self.stride, self.length - self.extent)

    def weights(self, blend: str) -> tf.Tensor:
        """`[count, extent]`, scaled so that the weights which meet at a position add up to 1."""
        inside = tf.range(self.extent, dtype=tf.int64)
        from_centre = tf.cast(inside + self.padding[0], tf.float64) - (self.size - 1) / 2
        if blend == "gaussian":
            profile = tf.exp(-0.5 * tf.square(from_centre / (_SIGMA * self.size)))
        else:
            profile = tf.ones_like(from_centre)
        positions = self.start(tf.range(self.count, dtype=tf.int64))[:, None] + inside
        weights = tf.broadcast_to(profile, tf.shape(positions))
        sums = tf.math.unsorted_segment_sum(weights, positions, self.length)
        return weights / tf.gather(sums, positions)


class WindowGrid:
    """The windows of a batch of volumes, numbered in the order in which they lie in memory.

    A window's weights are the product of three vectors. As those add up to 1 along each axis, so
    do the products at each voxel, and no volume of summed weights is needed to divide by.
    """

    def __init__(self, sizes: Sequence[Size], windows: Windows, blend: str) -> None:
        self.batch, *self.lengths, self.channels = sizes
        self.axes = [Axis(n, w.size, w.stride) for n, w in zip(self.lengths, windows, strict=True)]
        self._blend = blend
        self.ksizes = [window.size for window in windows]
        self.extents = [axis.extent for axis in self.axes]
        self._counts = [axis.count for axis in self.axes]
        self._padded = known(self.extents) != self.ksizes
        self.empty = 0 in known(sizes)
        self.count = 0 if self.empty else self.batch * math.prod(self._counts)

    def weights(self, dtype: tf.DType) -> list[tf.Tensor]:
        """For each of the three axes, the weights of its windows: `[count, extent]`."""
        return [tf.cast(axis.weights(self._blend), dtype) for axis in self.axes]

    def corner(self, index: Size) -> list[Size]:
        """Where a window begins, on all five axes."""
        item, *steps = self._steps(index)
        return [item, *(axis.start(step) for axis, step in zip(self.axes, steps, strict=True)), 0]

    def cut(self, volume: Any, index: Size) -> tf.Tensor:
        """A window, as a batch of one. A NumPy array is read there and nowhere else."""
        corner, sizes = self.corner(index), [1, *self.extents, self.channels]
        if isinstance(volume, np.ndarray):
            place = tuple(slice(at, at + size) for at, size in zip(corner, sizes, strict=True))
            window = from_numpy(volume[place])
        elif tracing_for_xla():
            window = dynamic_slice(volume, corner, sizes)
        else:
            window = tf.slice(volume, as_sizes(corner), as_sizes(sizes))
        if self._padded:
            window = tf.pad(window, as_sizes([(0, 0), *(a.padding for a in self.axes), (0, 0)]))
        if not tf.executing_eagerly():
            window.set_shape([1, *self.ksizes, *known([self.channels])])
        return window

    def weigh(self, result: tf.Tensor, index: Size, weights: list[tf.Tensor]) -> tf.Tensor:
        """Crop the padding from a window's result, and multiply it by the window's weights."""
        if self._padded:
            start = [0, *(axis.padding[0] for axis in self.axes), 0]
            result = tf.slice(
                result, as_sizes(start), as_sizes([1, *self.extents, result.shape[4]])
            )
        planes, rows, columns = map(tf.gather, weights, self._steps(index)[1:])
        if tracing_for_xla():
            return result * (planes[:, None, None] * rows[:, None] * columns)[None, ..., None]
        # TensorFlow's own kernels broadcast fastest over the rows or the columns of a matrix.
        (depth, height, width), channels = self.extents, result.shape[4]
        matrix = tf.reshape(result, as_sizes([depth * height, width * channels]))
        matrix *= tf.reshape(planes[:, None] * rows, [-1, 1])
        matrix *= tf.reshape(tf.tile(columns[:, None], [1, channels]), [1, -1])
        return tf.reshape(matrix, tf.shape(result))

    def _steps(self, index: Size) -> list[Size]:
        """Which volume of the batch a window is in, and which window it is along each axis."""
        steps = []
        for count in reversed(self._counts):
            steps.append(index % count)
            index = index // count
        return [index, *reversed(steps)]


def _smaller(a: Size, b: Size) -> Size:
    if isinstance(a, int) and isinstance(b, int):  # `tf.is_tensor` is too slow for each window.
        return min(a, b)
    return tf.minimum(tf.cast(a, tf.int64), tf.cast(b, tf.int64))
