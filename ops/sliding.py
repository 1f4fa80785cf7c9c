"""Runs a model over a volume that is too large for it, a few windows at a time."""

import functools
from typing import Any, Literal

import keras
import numpy as np
import tensorflow as tf

from pruner.ops._arguments import as_tensor, check_indexable, from_numpy, read_size
from pruner.ops._blending import EagerTotal, add_window, finished, zeros_for
from pruner.ops._model_graphs import Graph, Model, fingerprint, is_light, trace, try_to_trace
from pruner.ops._window_grid import WindowGrid
from pruner.ops.dispatch import SMALLEST_COMPILED, compilations
from pruner.ops.shapes import Size, known, sizes_of
from pruner.ops.windows import Sizes, read_windows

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
    if tf.executing_eagerly():
        return _run_eagerly(model, volume, grid, windows)
    graph = trace(model, windows, autograph=True)
    totals = _graph_loop(graph, grid, windows, volume)
    return tf.nest.pack_sequence_as(graph.structured_outputs, totals)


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
    """What the model is given."""
    count = read_size(_OP, "batch_size", batch_size)
    if tf.is_tensor(count) or count < 1:
        raise ValueError(f"{_OP}: batch_size must be a constant of at least 1, got {batch_size!r}")
    shape = [count, *grid.ksizes, *known([grid.channels])]
    check_indexable(_OP, f"windows of shape {shape}", shape)
    return tf.TensorSpec(shape, (volume if tf.is_tensor(volume) else from_numpy(volume[:0])).dtype)


def _run_eagerly(model: Model, volume: Any, grid: WindowGrid, windows: tf.TensorSpec) -> Any:
    """Compile a light model with the blend. Run a Keras model as a graph, and others as given."""
    large = np.prod(volume.shape) >= SMALLEST_COMPILED
    # An array would have to be copied whole, for which there is room if it has one channel.
    fusible = large and (tf.is_tensor(volume) or grid.channels == 1)
    is_keras = isinstance(model, keras.Layer)
    graph = try_to_trace(model, windows) if fusible or is_keras else None
    if graph is not None and fusible and is_light(graph):
        totals = _compiled_loop(graph, grid, windows, _tensor(volume))
        if totals is not None:
            return tf.nest.pack_sequence_as(graph.structured_outputs, totals)
    if graph is not None and is_keras:
        model = graph
    return _python_loop(model, grid, windows, volume, use_xla=bool(large))


def _compiled_loop(
    graph: Graph, grid: WindowGrid, windows: tf.TensorSpec, volume: tf.Tensor
) -> list[tf.Tensor] | None:
    """Run the model and the blend as one XLA program, or return None if that cannot be."""
    if not all(output.shape.is_fully_defined() for output in graph.outputs):
        return None
    name = (_graph_loop, fingerprint(graph), grid.key)
    loop = functools.partial(_graph_loop, graph, grid, windows)
    program = compilations.get(name, loop, (volume,))
    try:
        return None if program is None else program(volume)
    except (tf.errors.InvalidArgumentError, tf.errors.UnimplementedError):
        return None


def _graph_loop(
    graph: Graph, grid: WindowGrid, windows: tf.TensorSpec, volume: tf.Tensor
) -> list[tf.Tensor]:
    batch_size = windows.shape[0]
    outputs = tf.nest.flatten(graph.structured_outputs)
    _check_outputs(outputs, windows)

    def cut(index: tf.Tensor) -> tf.Tensor:
        return grid.cut(volume, tf.minimum(index, grid.count - 1))

    def add_batch(first: tf.Tensor, totals: list[tf.Tensor]) -> list[tf.Tensor]:
        if batch_size == 1:
            batch = cut(first)
        else:
            indices = first + tf.range(batch_size, dtype=tf.int64)
            batch = tf.map_fn(lambda i: cut(i)[0], indices, fn_output_signature=windows.dtype)
        results = [
            tf.stop_gradient(tf.ensure_shape(output, [*windows.shape[:4], None]))
            for output in tf.nest.flatten(graph(batch))
        ]

        def add(slot: Size, totals: list[tf.Tensor]) -> list[tf.Tensor]:
            pairs = zip(totals, results, strict=True)
            return [add_window(grid, total, result, slot, first + slot) for total, result in pairs]

        if batch_size == 1:  # With no inner loop, XLA fuses the model into the sum.
            return add(0, totals)
        return _repeat(add, totals, tf.minimum(grid.count - first, batch_size), 1)

    totals = [zeros_for(grid, output) for output in outputs]
    if not grid.empty:
        totals = _repeat(add_batch, totals, grid.count, batch_size)
    return [finished(total, output) for total, output in zip(totals, outputs, strict=True)]


def _repeat(body: Any, totals: list[tf.Tensor], stop: Size, step: int) -> list[tf.Tensor]:
    _, totals = tf.while_loop(
        lambda i, _: i < stop,
        lambda i, totals: (i + step, body(i, totals)),
        (tf.constant(0, tf.int64), totals),
        parallel_iterations=1,  # Or later batches would be cut and run ahead of the sum.
    )
    return totals


def _python_loop(
    model: Model, grid: WindowGrid, windows: tf.TensorSpec, volume: Any, use_xla: bool
) -> Any:
    batch_size = windows.shape[0]
    totals: list[EagerTotal] = []
    # An empty volume needs one call too, to learn what the model returns.
    for first in range(0, max(grid.count, 1), batch_size):
        indices = range(first, min(first + batch_size, grid.count))
        outputs = model(_cut_batch(grid, volume, indices, windows))
        results = [_read_output(output) for output in tf.nest.flatten(outputs)]
        _check_outputs(results, windows)
        totals = totals or [EagerTotal(grid, result, use_xla) for result in results]
        if [total.spec for total in totals] != list(map(tf.TensorSpec.from_tensor, results)):
            raise ValueError(f"{_OP}: the model's outputs changed shape or type between batches")
        for total, result in zip(totals, results, strict=True):
            for slot, index in enumerate(indices):
                total.add(result, slot, index)
    return tf.nest.pack_sequence_as(outputs, [total.result() for total in totals])


def _cut_batch(grid: WindowGrid, volume: Any, indices: range, windows: tf.TensorSpec) -> tf.Tensor:
    """A short batch is filled up with its last window, so that the model sees only one shape."""
    if not indices:
        return tf.zeros(windows.shape, windows.dtype)
    batch = [grid.cut(volume, index) for index in indices]
    return tf.concat(batch + batch[-1:] * (windows.shape[0] - len(batch)), 0)


def _read_output(output: Any) -> Any:
    return None if output is None else tf.stop_gradient(output)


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
