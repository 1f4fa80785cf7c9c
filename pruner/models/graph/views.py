"""Follows weights and products through the ops that only rearrange them."""

import math
from collections.abc import Iterator, Sequence

import tensorflow as tf

RESHAPES = ("Reshape", "ExpandDims", "Squeeze")
VIEWS = ("ReadVariableOp", "Cast", "Transpose", *RESHAPES)
_MEASURES = ("Shape", "VariableShape", "Size", "Rank")


class ObstacleError(Exception):
    """Why a kernel has no site."""


def readers_of(tensor: tf.Tensor) -> Iterator[tuple[tf.Operation, tf.Tensor]]:
    """Each op that computes with a weight, and the view of it that the op takes."""
    for op in dict.fromkeys(tensor.consumers()):
        if op.type in VIEWS and (op.type != "Cast" or op.outputs[0].dtype.is_floating):
            yield from readers_of(op.outputs[0])
        elif op.type not in _MEASURES:
            yield op, tensor


def source_of(view: tf.Tensor) -> tf.Tensor:
    return source_of(view.op.inputs[0]) if view.op.type in VIEWS else view


def only_reader(tensor: tf.Tensor, *kinds: str) -> tf.Operation | None:
    readers = [op for op in tensor.consumers() if op.type not in _MEASURES]
    return readers[0] if len(readers) == 1 and readers[0].type in kinds else None


def stored_axes(view: tf.Tensor, shape: tuple[int, ...]) -> list[list[int]]:
    """For each axis of a view of a weight, the stored axes longer than 1 that it joins."""
    op = view.op
    if op.type == "ReadVariableOp":
        return [[axis] if size > 1 else [] for axis, size in enumerate(shape)]
    axes = stored_axes(op.inputs[0], shape)
    if op.type == "Transpose" and (order := tf.get_static_value(op.inputs[1])) is not None:
        return [axes[axis] for axis in order]
    if op.type == "Transpose" or not view.shape.is_fully_defined():
        raise ObstacleError("it is rearranged before it is applied")
    waiting, joined = flattened(axes), []
    for size in view.shape:
        own: list[int] = []
        while (taken := math.prod(shape[axis] for axis in own)) < size:
            own.append(waiting.pop(0))
        if taken != size:
            raise ObstacleError("it is rearranged before it is applied")
        joined.append(own)
    return joined


def moved_axes(op: tf.Operation, axes: tuple[int, ...], outputs: int) -> tuple[int, ...]:
    """Where a transpose or a reshape puts the `axes` of a product's outputs, if that is known."""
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
    return [axis for own in axes for axis in own]


def long_axes(shape: tuple[int, ...]) -> list[int]:
    return [axis for axis, size in enumerate(shape) if size > 1]
