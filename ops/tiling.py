"""Ops that repeat a whole tensor."""

from typing import Any

import tensorflow as tf

from pruner.ops._arguments import as_tensor, check_indexable, read_size, read_sizes
from pruner.ops._copies import repeat_whole
from pruner.ops._guards import Guards, require, require_indexable, withheld
from pruner.ops.shapes import Size, known, sizes_of


def tile(x: Any, reps: Any) -> tf.Tensor:
    """Repeat the whole of `x`, `reps[i]` times along axis `i`.

    `reps` has one count per axis: a vector, or a list of integers and scalar tensors. A count of
    zero gives an empty axis.

    >>> tile([[1, 2]], [2, 2]).numpy().tolist()
    [[1, 2, 1, 2], [1, 2, 1, 2]]
    """
    op = "tile"
    x = as_tensor(op, "x", x)
    counts = read_sizes(op, "reps", reps, x.shape.rank, f"each axis of shape {list(x.shape)}")
    got = f"reps {known(counts)} on shape {list(x.shape)}"
    check_indexable(op, got, [*x.shape, *known(counts)])
    guards = require(op, "reps must not be negative", [n >= 0 for n in counts], got, counts)
    return _tile(op, x, counts, guards)


def tile_axis(x: Any, tiles: Any, axis: Any = 0) -> tf.Tensor:
    """Repeat the whole of `x`, `tiles` times along one axis, which may be negative.

    `tiles` and `axis` are each an integer, or a tensor with one element.

    >>> tile_axis([[1, 2]], 2, axis=-1).numpy().tolist()
    [[1, 2, 1, 2]]
    """
    op = "tile_axis"
    x = as_tensor(op, "x", x)
    rank = x.shape.rank
    tiles, axis = read_size(op, "tiles", tiles), read_size(op, "axis", axis)
    got = "tiles {} and axis {} on shape {}".format(*known([tiles, axis]), list(x.shape))
    check_indexable(op, got, [*x.shape, *known([tiles])])
    guards = require(op, "tiles must not be negative", [tiles >= 0], got, [tiles])
    in_range = [rank > 0, axis >= -rank, axis < rank]
    guards += require(op, "axis must be an axis of x", in_range, got, [axis])
    if rank == 1 or known([tiles]) == [1]:
        axis = 0  # Every axis gives the same result, so its shape can be known.
    return _tile(op, x, [_choose(axis % rank == i, tiles, 1) for i in range(rank)], guards)


def expand_size(x: Any, sizes: Any) -> tf.Tensor:
    """Grow axes of size 1 to `sizes`, which has one entry per axis; -1 leaves an axis alone.

    The gradient sums over the axes that grew.

    >>> expand_size([[1], [2]], [-1, 3]).numpy().tolist()
    [[1, 1, 1], [2, 2, 2]]
    """
    op = "expand_size"
    x = as_tensor(op, "x", x)
    wanted = read_sizes(op, "sizes", sizes, x.shape.rank, f"each axis of shape {list(x.shape)}")
    got = f"sizes {known(wanted)} on shape {list(x.shape)}"
    shape = [
        old if new == -1 or (new is None and old != 1) else new
        for old, new in zip(x.shape, known(wanted), strict=True)
    ]
    check_indexable(op, got, shape)
    pairs = list(zip(sizes_of(x), wanted, strict=True))
    rule = "sizes can change only axes of size 1, and only to a positive size"
    guards = require(op, rule, [_can_expand(old, new) for old, new in pairs], got, wanted)
    counts = [_choose(_both(old == 1, new > 1), new, 1) for old, new in pairs]
    y = _tile(op, x, counts, guards)
    y.set_shape(shape)
    return y


def _can_expand(old: Size, new: Size) -> Any:
    if isinstance(new, int) and new < 0:
        return new == -1
    return (new == -1) | (new == old) | ((old == 1) & (new > 0))


def _both(first: Any, second: Any) -> Any:
    return False if first is False or second is False else first & second


def _choose(condition: Any, size: Size, otherwise: Size) -> Size:
    if tf.is_tensor(condition):
        return tf.where(condition, tf.convert_to_tensor(size, tf.int64), otherwise)
    return size if condition else otherwise


def _tile(op: str, x: tf.Tensor, counts: list[Size], guards: Guards) -> tf.Tensor:
    guards = guards + require_indexable(op, sizes_of(x), counts)
    with tf.control_dependencies(guards):
        return repeat_whole(x, withheld(counts, guards))
