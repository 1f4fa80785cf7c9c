"""Runs a model over a volume that is too large for it, a few windows at a time."""

from collections.abc import Callable
from typing import Any, Literal, TypeAlias

import numpy as np
import tensorflow as tf

from pruner.ops._arguments import as_tensor, check_indexable, from_numpy, read_size
from pruner.ops._blending import Blender, make_blender
from pruner.ops._window_grid import WindowGrid
from pruner.ops.shapes import Size, known, sizes_of
from pruner.ops.windows import Sizes, read_windows

Model: TypeAlias = Callable[[tf.Tensor], Any]

_OP = "sliding_window"


def sliding_window(
    model: Model,
    volume: Any,
    ksizes: Sizes,
    strides: Sizes,
    *,
    blend: Literal["gaussian", "mean"] = "gaussian",
    batch_size: int = 1,
) -> Any:
    """Run `model` on windows that cover `volume`, and blend its results where they overlap.

    `volume` is `[batch, planes, rows, columns, channels]`, and `ksizes` and `strides` are each one
    size, three, or five with 1 at both ends. `model` is always given `batch_size` windows. It may
    change the number of channels, and return a list or dict of such outputs. The result has the
    same structure, the volume's size, and no gradient.

    >>> scan = tf.reshape(tf.range(4.0), [1, 1, 1, 4, 1])
    >>> def from_first(windows):
    ...     return windows - windows[:, :, :, :1]
    >>> sliding_window(from_first, scan, [1, 1, 3], 1, blend="mean").numpy().ravel().tolist()
    [0.0, 0.5, 1.5, 2.0]
    """
    if not callable(model):
        raise ValueError(
            f"{_OP}: model must be a Keras model, a signature or a function, "
            f"got {type(model).__name__}"
        )
    if not (isinstance(volume, np.ndarray) and tf.executing_eagerly()):
        volume = _tensor(volume)
    grid = _read_grid(volume, ksizes, strides, blend)
    windows = _read_batch(volume, grid, batch_size)
    loop = _python_loop if tf.executing_eagerly() else _graph_loop
    return loop(model, grid, windows, volume)


def _tensor(volume: Any) -> tf.Tensor:
    if isinstance(volume, np.ndarray):
        return from_numpy(volume)
    return as_tensor(_OP, "volume", volume)


def _read_grid(volume: Any, ksizes: Sizes, strides: Sizes, blend: str) -> WindowGrid:
    if len(volume.shape) != 5:
        raise ValueError(
            f"{_OP}: a volume has the 5 axes [batch, planes, rows, columns, channels], "
            f"got shape {list(volume.shape)}"
        )
    if blend not in ("gaussian", "mean"):
        raise ValueError(f"{_OP}: blend must be 'gaussian' or 'mean', got {blend!r}")
    windows = read_windows(_OP, ksizes, strides, "VALID", 1)
    if any(window.stride > window.size for window in windows):
        raise ValueError(
            f"{_OP}: strides {[window.stride for window in windows]} would leave gaps between "
            f"windows of ksizes {[window.size for window in windows]}"
        )
    return WindowGrid(sizes_of(volume) if tf.is_tensor(volume) else volume.shape, windows, blend)


def _read_batch(volume: Any, grid: WindowGrid, batch_size: Any) -> tf.TensorSpec:
    """The shape and type of the batch of windows that the model is given."""
    count = read_size(_OP, "batch_size", batch_size)
    if tf.is_tensor(count) or count < 1:
        raise ValueError(f"{_OP}: batch_size must be a constant of at least 1, got {batch_size!r}")
    shape = [count, *grid.ksizes, *known([grid.channels])]
    check_indexable(_OP, f"windows of shape {shape}", shape)
    return tf.TensorSpec(shape, (volume if tf.is_tensor(volume) else from_numpy(volume[:0])).dtype)


def _graph_loop(model: Model, grid: WindowGrid, windows: tf.TensorSpec, volume: tf.Tensor) -> Any:
    batch_size = windows.shape[0]
    graph = tf.function(lambda batch: model(batch)).get_concrete_function(windows)
    outputs = tf.nest.flatten(graph.structured_outputs)
    _check_outputs(outputs, windows)
    blenders = [
        make_blender(grid, tf.TensorSpec([*windows.shape[:4], output.shape[4]], output.dtype))
        for output in outputs
    ]

    def cut(index: tf.Tensor) -> tf.Tensor:
        return grid.cut(volume, tf.minimum(index, grid.count - 1))

    def add_batch(number: tf.Tensor, totals: list[tf.Tensor]) -> list[tf.Tensor]:
        first = number * batch_size
        if batch_size == 1:
            batch = cut(first)
        else:
            indices = first + tf.range(batch_size, dtype=tf.int64)
            batch = tf.map_fn(lambda i: cut(i)[0], indices, fn_output_signature=windows.dtype)
        results = [
            tf.stop_gradient(tf.ensure_shape(output, blender.output.shape))
            for blender, output in zip(blenders, tf.nest.flatten(graph(batch)), strict=True)
        ]

        def add(slot: Size, totals: list[tf.Tensor]) -> list[tf.Tensor]:
            return [
                blender.add(total, result, slot, first + slot)
                for blender, total, result in zip(blenders, totals, results, strict=True)
            ]

        if batch_size == 1:  # With no inner loop, XLA fuses the model into the sum.
            return add(0, totals)
        return _repeat(add, totals, tf.minimum(grid.count - first, batch_size))

    totals = [blender.zeros() for blender in blenders]
    if not grid.empty:
        totals = _repeat(add_batch, totals, (grid.count + batch_size - 1) // batch_size)
    return _results(graph.structured_outputs, blenders, totals)


def _repeat(body: Any, totals: list[tf.Tensor], count: Size) -> list[tf.Tensor]:
    """Replace `totals` by `body(i, totals)` for each `i` in `range(count)`."""
    # The step must be 1: XLA drops a loop from 0 to 1 that has a larger step.
    _, totals = tf.while_loop(
        lambda i, _: i < count,
        lambda i, totals: (i + 1, body(i, totals)),
        (tf.constant(0, tf.int64), totals),
        parallel_iterations=1,  # Or later batches would be cut and run ahead of the sum.
    )
    return totals


def _python_loop(model: Model, grid: WindowGrid, windows: tf.TensorSpec, volume: Any) -> Any:
    batch_size = windows.shape[0]
    # An empty volume needs one call too, to learn what the model returns.
    for first in range(0, max(grid.count, 1), batch_size):
        indices = range(first, min(first + batch_size, grid.count))
        outputs = model(_cut_batch(grid, volume, indices, windows))
        results = [_read_output(output) for output in tf.nest.flatten(outputs)]
        if first == 0:
            _check_outputs(results, windows)
            blenders = [make_blender(grid, tf.TensorSpec.from_tensor(r)) for r in results]
            totals = [blender.zeros() for blender in blenders]
        elif list(map(_shape_and_type, results)) != [_shape_and_type(b.output) for b in blenders]:
            raise ValueError(f"{_OP}: the model's outputs changed shape or type between batches")
        for slot, index in enumerate(indices):
            totals = [
                blender.add(total, result, slot, index)
                for blender, total, result in zip(blenders, totals, results, strict=True)
            ]
    return _results(outputs, blenders, totals)


def _results(structure: Any, blenders: list[Blender], totals: list[tf.Tensor]) -> Any:
    volumes = [blender.result(total) for blender, total in zip(blenders, totals, strict=True)]
    return tf.nest.pack_sequence_as(structure, volumes)


def _cut_batch(grid: WindowGrid, volume: Any, indices: range, windows: tf.TensorSpec) -> tf.Tensor:
    """A short batch is filled up with its last window, so that the model sees only one shape."""
    if not indices:
        return tf.zeros(windows.shape, windows.dtype)
    batch = [grid.cut(volume, index) for index in indices]
    batch += batch[-1:] * (windows.shape[0] - len(batch))
    return tf.concat(batch, 0) if len(batch) > 1 else batch[0]


def _read_output(output: Any) -> Any:
    if isinstance(output, np.ndarray):
        return from_numpy(output)
    return None if output is None else tf.stop_gradient(output)


def _shape_and_type(output: Any) -> Any:
    return None if output is None else (output.shape, output.dtype)


def _check_outputs(outputs: list[Any], windows: tf.TensorSpec) -> None:
    if not outputs or any(output is None for output in outputs):
        raise ValueError(f"{_OP}: the model must return a tensor, or a list or dict of tensors")
    for output in outputs:
        shape, dtype = output.shape, output.dtype
        if not shape.is_compatible_with([*windows.shape[:4], None]):
            raise ValueError(
                f"{_OP}: the model may change only the number of channels, but for windows of "
                f"shape {list(windows.shape)} it returned shape {list(shape)}"
            )
        if shape.rank is None or shape[4] is None:
            raise ValueError(
                f"{_OP}: in a graph, the number of channels that the model returns must be known; "
                "set it with tf.ensure_shape"
            )
        if not (dtype.is_floating or dtype.is_integer or dtype.is_bool):
            raise ValueError(f"{_OP}: the model must return real numbers, got {dtype.name}")
