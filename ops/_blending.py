"""Adds the weighted results of windows into a volume, and never copies that volume."""

import tensorflow as tf

from pruner.ops._gradients import is_half
from pruner.ops._internals import dynamic_slice, dynamic_update_slice, tracing_for_xla
from pruner.ops._window_grid import WindowGrid
from pruner.ops.dispatch import compilations
from pruner.ops.shapes import Size, as_sizes, known


def zeros_for(grid: WindowGrid, results: tf.Tensor | tf.TensorSpec) -> tf.Tensor:
    """The volume to which such results are added."""
    dtype = tf.float64 if results.dtype == tf.float64 else tf.float32
    sizes = [grid.batch, *grid.lengths, results.shape[4]]
    # `tf.zeros` could become a constant, which adding in place would change for later calls.
    zeros = tf.raw_ops.Empty(shape=tf.cast(as_sizes(sizes), tf.int32), dtype=dtype, init=True)
    zeros.set_shape(known(sizes))
    return zeros


def finished(total: tf.Tensor, results: tf.Tensor | tf.TensorSpec) -> tf.Tensor:
    return tf.stop_gradient(tf.cast(total, results.dtype) if is_half(results.dtype) else total)


def add_window(
    grid: WindowGrid, total: tf.Tensor, results: tf.Tensor, slot: Size, index: Size
) -> tf.Tensor:
    """Add `results[slot]` as window `index`. `total` is used up: only the sum may be read."""
    result = results if results.shape[0] == 1 else tf.gather(results, slot)[None]
    share, corner = grid.weigh(tf.cast(result, total.dtype), index), grid.corner(index)
    if tracing_for_xla():
        so_far = dynamic_slice(total, corner, [1, *grid.extents, results.shape[4]])
        return dynamic_update_slice(total, so_far + share, corner)
    return _add_to_rows(grid, total, share, corner)


def _add_to_rows(
    grid: WindowGrid, total: tf.Tensor, share: tf.Tensor, corner: list[Size]
) -> tf.Tensor:
    """Without XLA, TensorFlow adds in place only to whole rows, so widen the window to those."""
    item, plane, row, column, _ = corner
    (planes, rows, columns), (depth, height, width) = grid.lengths, grid.extents
    channels = total.shape[4]
    share = tf.reshape(share, as_sizes([depth * height, width * channels]))
    margins = [column * channels, (columns - column - width) * channels]
    share = tf.pad(share, as_sizes([[0, 0], margins]))
    firsts = (item * planes + plane + tf.range(depth, dtype=tf.int64)) * rows + row
    numbers = tf.reshape(firsts[:, None] + tf.range(height, dtype=tf.int64), [-1])
    table = tf.reshape(total, as_sizes([grid.batch * planes * rows, columns * channels]))
    # `tf.tensor_scatter_nd_add` would copy the table, even in a loop that has no other use for it.
    table = tf.raw_ops.InplaceAdd(x=table, i=tf.cast(numbers, tf.int32), v=share)
    added = tf.reshape(table, as_sizes([grid.batch, *grid.lengths, channels]))
    added.set_shape(total.shape)
    return added


class EagerTotal:
    """One output's volume, for a loop in Python. `results` is any batch of that output."""

    def __init__(self, grid: WindowGrid, results: tf.Tensor, use_xla: bool) -> None:
        self.spec = tf.TensorSpec.from_tensor(results)
        self._grid = grid
        self._total = zeros_for(grid, results)
        self._program = None
        if use_xla:
            # XLA writes into the memory of a variable, where it would copy a tensor.
            self._total = tf.Variable(self._total, trainable=False)
            self._program = compilations.get(
                (add_window, grid.key),
                lambda total, *window: _add_to_variable(grid, total, *window),
                (self._total, results, as_sizes([0, 0])),
            )
            if self._program is None:
                self._total = self._total.value()

    def add(self, results: tf.Tensor, slot: int, index: int) -> None:
        if self._program is None:
            self._total = add_window(self._grid, self._total, results, slot, index)
        else:
            self._program(self._total, results, as_sizes([slot, index]))

    def result(self) -> tf.Tensor:
        return finished(tf.convert_to_tensor(self._total), self.spec)


def _add_to_variable(
    grid: WindowGrid, total: tf.Variable, results: tf.Tensor, slot_and_index: tf.Tensor
) -> None:
    total.assign(add_window(grid, total.value(), results, *tf.unstack(slot_and_index)))
