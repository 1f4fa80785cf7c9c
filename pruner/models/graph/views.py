"""Follows tensors through the ops that only read, cast, transpose or reshape them.

The result of such ops is called a *view* of the tensor.
"""

import math
from collections.abc import Iterator, Sequence

import tensorflow as tf

RESHAPES = ("Reshape", "ExpandDims", "Squeeze")
VIEWS = ("ReadVariableOp", "Cast", "Transpose", *RESHAPES)
SHAPE_OPS = ("Shape", "VariableShape", "Size", "Rank")


class ObstacleError(Exception):
    """Says why a kernel cannot be calibrated as a matrix product."""


def consumers_of(tensor: tf.Tensor) -> Iterator[tuple[tf.Operation, tf.Tensor]]:
    """Yield each op that computes with a weight, and the view of the weight that it takes."""
    for op in dict.fromkeys(tensor.consumers()):
        if op.type in VIEWS and (op.type != "Cast" or op.outputs[0].dtype.is_floating):
            yield from consumers_of(op.outputs[0])
        elif op.type not in SHAPE_OPS:
            yield op, tensor


def source_of(view: tf.Tensor) -> tf.Tensor:
    """Return the tensor of which this is a view."""
    return source_of(view.op.inputs[0]) if view.op.type in VIEWS else view


def only_consumer(tensor: tf.Tensor, *kinds: str) -> tf.Operation | None:
    """Return the one op that uses the values of `tensor`, if it is of one of these types."""
    consumers = [op for op in tensor.consumers() if op.type not in SHAPE_OPS]
    return consumers[0] if len(consumers) == 1 and consumers[0].type in kinds else None


def stored_axes(view: tf.Tensor, shape: tuple[int, ...]) -> list[list[int]]:
    """For each axis of a view of a weight, list the axes of the weight that it merges.

    Axes of size 1 are left out. A view that splits an axis raises `ObstacleError`.
    """
    op = view.op
    if op.type == "ReadVariableOp":
        return [[axis] if size > 1 else [] for axis, size in enumerate(shape)]
    axes = stored_axes(op.inputs[0], shape)
    if op.type == "Transpose" and (order := tf.get_static_value(op.inputs[1])) is not None:
        return [axes[axis] for axis in order]
    if op.type == "Transpose" or not view.shape.is_fully_defined():
        raise ObstacleError("it is rearranged before it is applied")
    waiting, result = flattened(axes), []
    for size in view.shape:
        merged: list[int] = []
        while (taken := math.prod(shape[axis] for axis in merged)) < size:
            merged.append(waiting.pop(0))
        if taken != size:
            raise ObstacleError("it is rearranged before it is applied")
        result.append(merged)
    return result


def moved_axes(op: tf.Operation, axes: tuple[int, ...], outputs: int) -> tuple[int, ...]:
    """Return where a transpose or reshape moves the `axes` that hold `outputs` features.

    Axes are negative indices. The result is empty if they are reordered or cannot be followed.
    """
    before, after = op.inputs[0].shape, op.outputs[0].shape
    if after.rank is None:
        return ()
    if op.type == "Transpose":
        if (order := tf.get_static_value(op.inputs[1])) is None:
            return ()
        moved = [list(order).index(axis + after.rank) - after.rank for axis in axes]
        return tuple(moved) if moved == sorted(moved) else ()
    if axes != tuple(range(axes[0], axes[-1] + 1)):
        return ()
    if op.type == "Squeeze" and axes[-1] != -1:  # A Conv1D with its channels first.
        dropped = [axis % before.rank - before.rank for axis in op.get_attr("squeeze_dims")]
        is_known = dropped and not set(dropped) & set(axes)
        return tuple(axis + sum(d > axis for d in dropped) for axis in axes) if is_known else ()
    counts = range(1, after.rank + 1) if axes[-1] == -1 else ()
    return next((tuple(range(-n, 0)) for n in counts if after[-n:].num_elements() == outputs), ())


def flattened(axes: Sequence[Sequence[int]]) -> list[int]:
    return [axis for merged in axes for axis in merged]


def long_axes(shape: tuple[int, ...]) -> list[int]:
    """Return the axes whose size is over 1."""
    return [axis for axis, size in enumerate(shape) if size > 1]
