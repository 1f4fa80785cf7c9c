"""Adds the weighted results of windows into a volume, and never copies that volume."""

import math

import tensorflow as tf

from pruner.ops._gradients import is_half
from pruner.ops._internals import dynamic_slice, dynamic_update_slice, tracing_for_xla
from pruner.ops._window_grid import WindowGrid
from pruner.ops.dispatch import SMALLEST_COMPILED, compilations
from pruner.ops.shapes import Size, as_sizes, known, sizes_of

# `InplaceAdd` takes as long to start on a row as to add this many elements.
_ROW_OVERHEAD = 48


class Blender:
    """Blends one output of a model into a volume, eagerly or in a graph.

    Start with `total = zeros()`, replace `total` by `add(total, ...)` for each window, and end with
    `result(total)`. The sum is made in place, so an earlier `total` must not be used again.

    Args:
        grid: The windows.
        output: The shape and type of a batch of results, `[batch_size, *ksizes, channels]`.
    """

    def __init__(self, grid: WindowGrid, output: tf.TensorSpec) -> None:
        self.output = output
        self._grid = grid
        self._dtype = tf.float64 if output.dtype == tf.float64 else tf.float32
        self._sizes = [grid.batch, *grid.lengths, output.shape[4]]
        self._weights = grid.weights(self._dtype)
        self._run = _best_run(grid.lengths[2], grid.extents[2], output.shape[4])

    def zeros(self) -> tf.Tensor:
        # `tf.zeros` could become a constant, which adding in place would change for later calls.
        shape = tf.cast(as_sizes(self._sizes), tf.int32)
        zeros = tf.raw_ops.Empty(shape=shape, dtype=self._dtype, init=True)
        zeros.set_shape(known(self._sizes))
        return zeros

    def add(self, total: tf.Tensor, results: tf.Tensor, slot: Size, index: Size) -> tf.Tensor:
        """Add `results[slot]` at the place of the window with the number `index`."""
        grid = self._grid
        window = _weighted(grid, self._weights, results, slot, index)
        if tracing_for_xla():
            return _add_to_slice(total, window, grid.corner(index))
        return _add_to_rows(grid, total, window, grid.corner(index), self._run)

    def result(self, total: tf.Tensor) -> tf.Tensor:
        dtype = self.output.dtype
        return tf.stop_gradient(tf.cast(total, dtype) if is_half(dtype) else total)


class CompiledBlender(Blender):
    """Weighs and adds each window in one XLA program, for a loop that runs eagerly.

    XLA writes in place only into a variable, so `total` is one. A graph cannot use this: once it
    is loaded from a SavedModel, calls that run at the same time would share the variable.
    """

    def zeros(self) -> tf.Variable:
        return tf.Variable(super().zeros(), trainable=False)

    def add(self, total: tf.Variable, results: tf.Tensor, slot: Size, index: Size) -> tf.Variable:
        grid = self._grid

        def add(
            total: tf.Variable, results: tf.Tensor, slot_and_index: tf.Tensor, *weights: tf.Tensor
        ) -> None:
            slot, index = tf.unstack(slot_and_index)
            window = _weighted(grid, list(weights), results, slot, index)
            total.assign(_add_to_slice(total.value(), window, grid.corner(index)))

        arguments = (total, results, as_sizes([slot, index]), *self._weights)
        program = compilations.get((CompiledBlender, *grid.axes), add, arguments)
        if program is None:  # The process may compile no more.
            total.assign(super().add(total.value(), results, slot, index))
        else:
            program(*arguments)
        return total

    def result(self, total: tf.Variable) -> tf.Tensor:
        return super().result(total.value())


def make_blender(grid: WindowGrid, output: tf.TensorSpec) -> Blender:
    """Return the fastest blender for this volume, which is a compiled one if it is large."""
    if tf.executing_eagerly():
        elements = grid.batch * math.prod(grid.lengths) * output.shape[4]
        if elements >= SMALLEST_COMPILED:
            return CompiledBlender(grid, output)
    return Blender(grid, output)


def _weighted(
    grid: WindowGrid, weights: list[tf.Tensor], results: tf.Tensor, slot: Size, index: Size
) -> tf.Tensor:
    result = results if results.shape[0] == 1 else tf.gather(results, slot)[None]
    return grid.weigh(tf.cast(result, weights[0].dtype), index, weights)


def _add_to_slice(total: tf.Tensor, window: tf.Tensor, corner: list[Size]) -> tf.Tensor:
    """Add a window under XLA."""
    so_far = dynamic_slice(total, corner, sizes_of(window))
    return dynamic_update_slice(total, so_far + window, corner)


def _add_to_rows(
    grid: WindowGrid, total: tf.Tensor, window: tf.Tensor, corner: list[Size], run: Size
) -> tf.Tensor:
    """Add a window without XLA, where TensorFlow adds in place only to whole rows of a matrix.

    The volume is viewed as a matrix with a run of neighbouring columns in each row, and the window
    is padded with zeros to a whole number of runs.
    """
    item, plane, row, column, _ = corner
    (planes, rows, columns), (depth, height, width) = grid.lengths, grid.extents
    channels = total.shape[4]
    first, stop = column // run, (column + width + run - 1) // run
    margins = [(column - first * run) * channels, (stop * run - column - width) * channels]
    window = tf.reshape(window, as_sizes([depth * height, width * channels]))
    window = tf.pad(window, as_sizes([[0, 0], margins]))

    lines = (item * planes + plane + _range(0, depth))[:, None] * rows + row + _range(0, height)
    runs = tf.reshape(lines[..., None] * (columns // run) + _range(first, stop), [-1])
    row_count = grid.batch * planes * rows * (columns // run)
    # `tf.tensor_scatter_nd_add` would copy the matrix, even in a loop that has no other use for it.
    matrix = tf.raw_ops.InplaceAdd(
        x=tf.reshape(total, as_sizes([row_count, run * channels])),
        i=tf.cast(runs, tf.int32),
        v=tf.reshape(window, as_sizes([depth * height * (stop - first), run * channels])),
    )
    added = tf.reshape(matrix, as_sizes([grid.batch, *grid.lengths, channels]))
    added.set_shape(total.shape)
    return added


def _best_run(columns: Size, width: Size, channels: int) -> Size:
    """The divisor of `columns` that best balances the padding against the number of rows."""
    lengths = _range(1, tf.maximum(as_sizes([columns])[0], 1) + 1)
    costs = (width + lengths) * (channels * lengths + _ROW_OVERHEAD) / lengths
    best = 1 + tf.argmin(tf.where(columns % lengths == 0, tf.cast(costs, tf.float32), math.inf))
    return int(best) if tf.executing_eagerly() else best


def _range(start: Size, stop: Size) -> tf.Tensor:
    return tf.range(start, stop, dtype=tf.int64)
