"""Moves voxels into patches and back. Arguments are already checked.

The number of nodes does not grow with the window. No intermediate outgrows the input and the
output together by more than a constant factor, whatever the stride and the rate.
"""

import math
from typing import NamedTuple, TypeAlias

import tensorflow as tf

from pruner.ops._gradients import widened, with_gradient
from pruner.ops._overlap_add import overlap_add
from pruner.ops.shapes import Size, known, sizes_of
from pruner.ops.windows import Window, Windows, patches_sizes

Margins: TypeAlias = list[tuple[Size, Size]]


def split_into_patches(x: tf.Tensor, windows: Windows) -> tf.Tensor:
    """Extract windows that lie edge to edge, which takes only a transpose."""
    batch, *lengths, channels = volume = sizes_of(x)
    _, planes, rows, columns, _ = shape = patches_sizes(volume, windows)
    depth, height, width = (window.size for window in windows)
    fit = _pad if windows[0].padded else _crop
    x = fit(x, _misfit(lengths, windows))
    x = tf.reshape(x, [batch * planes, depth, rows, height, columns, width * channels])
    return tf.reshape(tf.transpose(x, [0, 2, 4, 1, 3, 5]), shape)


def join_patches(patches: tf.Tensor, volume: list[Size], windows: Windows) -> tf.Tensor:
    """The adjoint of `split_into_patches`."""
    batch, *lengths, channels = volume
    _, planes, rows, columns, _ = patches_sizes(volume, windows)
    depth, height, width = (window.size for window in windows)
    x = tf.reshape(patches, [batch * planes, rows, columns, depth, height, width * channels])
    x = tf.transpose(x, [0, 3, 1, 4, 2, 5])
    x = tf.reshape(x, [batch, planes * depth, rows * height, columns * width, channels])
    restore = _crop if windows[0].padded else _pad
    return restore(x, _misfit(lengths, windows))


def _misfit(lengths: list[Size], windows: Windows) -> Margins:
    """What whole windows need added to each axis if it is padded, or else leave over."""
    return [
        (w.overhang(n) // 2, (w.overhang(n) + 1) // 2) if w.padded else (0, n % w.size)
        for w, n in zip(windows, lengths, strict=True)
    ]


def gather_patches(x: tf.Tensor, windows: Windows) -> tf.Tensor:
    """Extract any windows."""
    volume = sizes_of(x)

    def forward(x: tf.Tensor) -> tf.Tensor:
        x = _pad(x, _zero_slots(volume[1:4], windows))
        for selection in _selections(volume, windows):
            x = selection.take(x)
        return tf.reshape(x, patches_sizes(volume, windows))

    def backward(dy: tf.Tensor) -> tf.Tensor:
        wide = widened(dy)
        total = overlap_add(wide, volume, windows)
        return tf.cast(add_up_patches(wide, volume, windows) if total is None else total, dy.dtype)

    return with_gradient(x, forward, backward)


def add_up_patches(patches: tf.Tensor, volume: list[Size], windows: Windows) -> tf.Tensor:
    """The adjoint of `gather_patches`."""
    for selection in reversed(_selections(volume, windows)):
        patches = selection.add_back(patches)
    padded = tf.reshape(patches, _with_zero_slots(volume, windows))
    return _crop(padded, _zero_slots(volume[1:4], windows))


def coverage(lengths: list[Size], windows: Windows, dtype: tf.DType) -> tf.Tensor:
    """How many patches hold each voxel, or 1 if none does: `[planes, rows, columns, 1]`."""
    counts = []
    for window, length in zip(windows, lengths, strict=True):
        taps = _taps(window, length)
        hits = tf.math.unsorted_segment_sum(tf.ones_like(taps, tf.float32), taps, length + 1)
        counts.append(tf.cast(tf.maximum(hits[:-1], 1), dtype))
    planes, rows, columns = counts
    return planes[:, None, None, None] * rows[:, None, None] * columns[:, None]


class _Selection(NamedTuple):
    """Picks `indices` from the middle axis of a tensor viewed as `[outer, length, inner]`."""

    outer: Size
    length: Size
    inner: Size
    indices: tf.Tensor

    def take(self, x: tf.Tensor) -> tf.Tensor:
        x = tf.reshape(x, [self.outer, self.length, self.inner])
        return tf.gather(x, tf.reshape(self.indices, [-1]), axis=1)

    def add_back(self, taken: tf.Tensor) -> tf.Tensor:
        indices = tf.reshape(self.indices, [-1])
        if isinstance(self.length, int) and self.length <= tf.int32.max:
            indices = tf.cast(indices, tf.int32)  # Every thread of the sum reads all of them.
        taken = tf.reshape(taken, [self.outer, *sizes_of(indices), self.inner])
        total = tf.math.unsorted_segment_sum(tf.transpose(taken, [1, 0, 2]), indices, self.length)
        return tf.transpose(total, [1, 0, 2])


def _selections(volume: list[Size], windows: Windows) -> list[_Selection]:
    """Cut every line of voxels into the runs that windows cover, then put the runs in order.

    The large last step so copies `window columns × channels` elements at a time.
    """
    batch, planes, rows, columns, channels = _with_zero_slots(volume, windows)
    plane_taps, row_taps, column_taps = map(_taps, windows, volume[1:4])
    plane_taps += _range(batch)[:, None, None] * planes
    # The line behind each [batch, window plane, window row, plane in it, row in it].
    lines = plane_taps[:, :, None, :, None] * rows + row_taps[:, None, :]
    line_count, lines_read = batch * planes * rows, math.prod(sizes_of(lines))

    selections = []
    if None not in known([line_count, lines_read]) and lines_read < line_count:
        selections.append(_Selection(1, line_count, columns * channels, lines))
        lines, line_count = _range(lines_read), lines_read
    runs_per_line, run = sizes_of(column_taps)
    lines = tf.reshape(lines, [-1, 1, windows[0].size * windows[1].size])
    runs = lines * runs_per_line + _range(runs_per_line)[:, None]
    step = _columns_together(windows[2], columns)
    return [
        *selections,
        _Selection(line_count, columns // step, step * channels, column_taps[:, ::step] // step),
        _Selection(1, line_count * runs_per_line, run * channels, runs),
    ]


def _columns_together(window: Window, length: Size) -> int:
    """How many neighbours every window takes or leaves as one, so that one copy moves them."""
    plain = isinstance(length, int) and window.rate == 1 and not window.padded
    return math.gcd(window.size, window.stride, length) if plain else 1


def _taps(window: Window, length: Size) -> tf.Tensor:
    """The position that each `[window, place in it]` reads; `length` stands for padding."""
    starts = _range(window.count(length)) * window.stride + window.start(length)
    taps = starts[:, None] + _range(window.size) * window.rate
    return tf.where((taps < 0) | (taps > length), tf.cast(length, tf.int64), taps)


def _zero_slots(lengths: list[Size], windows: Windows) -> Margins:
    """One zero after each axis does for all its padding, which a rate could make enormous."""
    overhangs = known(w.overhang(n) for w, n in zip(windows, lengths, strict=True))
    return [(0, int(overhang != 0)) for overhang in overhangs]


def _with_zero_slots(volume: list[Size], windows: Windows) -> list[Size]:
    batch, *lengths, channels = volume
    slots = _zero_slots(lengths, windows)
    return [batch, *(n + slot for n, (_, slot) in zip(lengths, slots, strict=True)), channels]


def _range(size: Size) -> tf.Tensor:
    return tf.range(size, dtype=tf.int64)


def _pad(x: tf.Tensor, margins: Margins) -> tf.Tensor:
    if all(known(margin) == [0, 0] for margin in margins):
        return x
    return tf.pad(x, tf.convert_to_tensor([(0, 0), *margins, (0, 0)], tf.int64))


def _crop(x: tf.Tensor, margins: Margins) -> tf.Tensor:
    if all(known(margin) == [0, 0] for margin in margins):
        return x
    lengths = sizes_of(x)[1:4]
    kept = [slice(before, n - after) for (before, after), n in zip(margins, lengths, strict=True)]
    return x[:, *kept]
