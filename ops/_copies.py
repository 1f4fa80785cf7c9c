"""The two ways to copy along axes, whole or element by element. Arguments are already checked."""

from collections.abc import Sequence

import tensorflow as tf

from pruner.ops._gradients import is_half, widened, with_gradient
from pruner.ops.shapes import Size, known, sizes_of


def repeat_whole(x: tf.Tensor, counts: Sequence[Size]) -> tf.Tensor:
    """`ab` becomes `abab`."""
    if x.dtype == tf.uint16:  # The one integer type that has no Tile kernel.
        return tf.bitcast(repeat_whole(tf.bitcast(x, tf.int16), counts), tf.uint16)

    def forward(x: tf.Tensor) -> tf.Tensor:
        y = tf.tile(x, tf.convert_to_tensor(counts, tf.int64))
        y.set_shape(_grown_shape(x, counts))
        return y

    # TensorFlow's own gradient sums halves as halves, and its second gradient is a broadcast
    # that fails once three axes grow. Where it does serve, it costs less to call.
    growing = _growing_axes(counts)
    if len(growing) < 3 and not is_half(x.dtype):
        return forward(x)
    sizes = sizes_of(x)
    view, copies = _interleaved(counts, sizes), [2 * axis for axis in growing]
    return with_gradient(x, forward, lambda dy: _sum_copies(dy, view, copies, sizes))


def repeat_elements(x: tf.Tensor, counts: Sequence[int]) -> tf.Tensor:
    """`ab` becomes `aabb`."""
    sizes = sizes_of(x)
    view, copies = _interleaved(sizes, counts), [2 * axis + 1 for axis in _growing_axes(counts)]

    def forward(x: tf.Tensor) -> tf.Tensor:
        # One axis at a time stays within broadcast's five, and XLA joins the steps. Starting
        # from the last leaves the largest step to copy the longest runs.
        shape = _interleaved(sizes, [1] * len(sizes))
        y = tf.reshape(x, shape)
        for axis in reversed(copies):
            shape[axis] = view[axis]
            y = tf.broadcast_to(y, shape)
        y = tf.reshape(y, [size * count for size, count in zip(sizes, counts, strict=True)])
        y.set_shape(_grown_shape(x, counts))
        return y

    if not is_half(x.dtype):
        return forward(x)
    return with_gradient(x, forward, lambda dy: _sum_copies(dy, view, copies, sizes))


def _sum_copies(dy: tf.Tensor, view: list[Size], axes: list[int], shape: list[Size]) -> tf.Tensor:
    total = tf.reshape(widened(dy), view)
    for axis in axes:
        total = tf.reduce_sum(total, axis, keepdims=True)
    return tf.cast(tf.reshape(total, shape), dy.dtype)


def _growing_axes(counts: Sequence[Size]) -> list[int]:
    return [axis for axis, count in enumerate(known(counts)) if count != 1]


def _interleaved(outer: Sequence[Size], inner: Sequence[Size]) -> list[Size]:
    return [size for pair in zip(outer, inner, strict=True) for size in pair]


def _grown_shape(x: tf.Tensor, counts: Sequence[Size]) -> list[int | None]:
    pairs = zip(x.shape, known(counts), strict=True)
    return [0 if 0 in (size, count) else size and count and size * count for size, count in pairs]
