"""Block pooling that gives the same bits eagerly, in a graph and under XLA."""

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any, Literal, get_args

import tensorflow as tf

from pruner.ops._arguments import as_tensor, block_dims_for, check_indexable
from pruner.ops._gradients import with_gradient
from pruner.ops.dispatch import fused
from pruner.ops.expansion import expand_tensor
from pruner.ops.shapes import Size, sizes_of

Pooling = Literal["mean", "max", "l2"]

# Each term of a sum is a node of the graph, so longer blocks are reduced in several levels.
_TERMS_PER_LEVEL = 16


def block_pool(x: Any, block_dims: Sequence[int], pooling: Pooling = "mean") -> tf.Tensor:
    """Reduce each block to its `mean`, `max` or `l2` (root mean square).

    Blocks start at index 0, and a partial edge block is reduced over the elements that it has.
    Integer results are truncated. `max` shares a tied gradient equally, and `l2` has gradient 0
    at an all-zero block.

    >>> block_pool([1.0, 2.0, 7.0], [2], "mean").numpy().tolist()
    [1.5, 7.0]
    """
    x = as_tensor("block_pool", "x", x)
    dims = block_dims_for("block_pool", block_dims, x.shape)
    if pooling not in get_args(Pooling):
        raise ValueError(f"block_pool: pooling must be mean, max or l2, got {pooling!r}")
    if not (x.dtype.is_floating or x.dtype.is_integer):
        raise ValueError(f"block_pool: x must hold real numbers, got {x.dtype.name}")
    dims = tuple(
        dim if size is None else min(dim, size or 1)
        for dim, size in zip(dims, x.shape, strict=True)
    )
    check_indexable("block_pool", f"block_dims {list(dims)} on shape {list(x.shape)}", dims)
    return with_gradient(
        x,
        lambda x: _pool(x, dims=dims, pooling=pooling),
        lambda dy: _gradient(dy, x, dims, pooling),
    )


@fused
def _pool(x: tf.Tensor, *, dims: tuple[int, ...], pooling: Pooling) -> tf.Tensor:
    return tf.cast(reduce_blocks(x, dict(enumerate(dims)), pooling), x.dtype)


def reduce_blocks(
    x: tf.Tensor, dims: dict[int, int], pooling: Pooling, magnitudes: bool = False
) -> tf.Tensor:
    """Pool `dims[axis]` elements along each axis, in the order given, with no gradient.

    The result may be of a wider type. With `magnitudes` it pools absolute values, which is
    several times faster than passing `abs(x)`: XLA would write that to memory first.
    """
    dims = {axis: dim for axis, dim in dims.items() if dim > 1}
    magnitudes = (magnitudes or pooling == "l2") and not x.dtype.is_unsigned
    value = tf.abs if magnitudes else _unchanged
    if not dims:
        return value(x)
    if pooling == "max":
        return _reduce(x, dims, value, _largest, 0 if magnitudes else _lowest(x.dtype))
    counts = _block_sizes(x, dims)
    if x.dtype.is_integer and pooling == "mean":
        return _integer_mean(x, dims, tf.cast(counts, tf.int64))

    # Sums are float64, in which squares of float32 are exact and cannot overflow.
    def term(part: tf.Tensor) -> tf.Tensor:
        part = tf.cast(part, tf.float64)
        return value(part) if pooling == "mean" else _square(part)

    # XLA would turn a division into this product, so every mode multiplies.
    result = _reduce(x, dims, term, _sum_in_order, 0) * (1 / counts)
    result = tf.sqrt(result) if pooling == "l2" else result
    if x.dtype == tf.float64:
        # With no wider type to sum in, equal values could otherwise miss their own mean.
        highest = _reduce(x, dims, value, _largest, 0 if magnitudes else -math.inf)
        lowest = _reduce(x, dims, value, _smallest, math.inf)
        result = _larger(tf.where(result > highest, highest, result), lowest)
    return result


def _integer_mean(x: tf.Tensor, dims: dict[int, int], counts: tf.Tensor) -> tf.Tensor:
    """Return the exact mean, truncated. Each half of the 64 bits is summed alone, and so fits."""
    x = tf.cast(x, tf.uint64 if x.dtype == tf.uint64 else tf.int64)
    halves = tf.bitwise.right_shift(x, 32), tf.bitwise.bitwise_and(x, 2**32 - 1)
    high, low = (_reduce(tf.cast(half, tf.int64), dims, _unchanged, sum, 0) for half in halves)
    low += high % counts * 2**32
    floor = tf.cast(high // counts, x.dtype) * 2**32 + tf.cast(low // counts, x.dtype)
    return floor + tf.cast((floor < 0) & (low % counts != 0), x.dtype)


def _reduce(x: tf.Tensor, dims: dict[int, int], first: Any, combine: Any, fill: Any) -> tf.Tensor:
    """Apply `first` to each element and `combine` over each block, padding edges with `fill`."""
    for axis, dim in dims.items():
        shape = sizes_of(x)
        before, after = math.prod(shape[:axis]), math.prod(shape[axis + 1 :])
        x, blocks = _split(x, before, shape[axis], after, dim, fill)
        while dim > 1:
            terms = min(dim, _TERMS_PER_LEVEL)
            x, dim = _split(x, before * blocks, dim, after, terms, fill)
            x = combine([first(part) for part in tf.unstack(x, terms, axis=2)])
            first = _unchanged
        x = tf.reshape(x, [*shape[:axis], blocks, *shape[axis + 1 :]])
    return x


def _split(
    x: tf.Tensor, before: Size, length: Size, after: Size, part: int, fill: Any
) -> tuple[tf.Tensor, Size]:
    """Reshape to `[before, parts, part, after]`, padding a short last part."""
    parts = (length + part - 1) // part
    missing = parts * part - length
    if tf.is_tensor(missing) or missing:
        x = tf.reshape(x, [before, length, after])
        x = tf.pad(x, [[0, 0], [0, missing], [0, 0]], constant_values=tf.constant(fill, x.dtype))
    return tf.reshape(x, [before, parts, part, after]), parts


def _block_sizes(x: tf.Tensor, dims: dict[int, int]) -> Any:
    """The number of elements in each block, in a shape that broadcasts against the result."""
    shape = sizes_of(x)
    sizes: Any = 1
    for axis, dim in dims.items():
        if not tf.is_tensor(shape[axis]) and shape[axis] % dim == 0:
            sizes *= dim
        else:
            left = shape[axis] - tf.range(0, shape[axis], dim, dtype=tf.int64)
            trailing = [1] * (len(shape) - axis - 1)
            sizes *= tf.reshape(tf.cast(tf.minimum(left, dim), tf.float64), [-1, *trailing])
    return tf.convert_to_tensor(sizes, tf.float64)


def _sum_in_order(terms: list[tf.Tensor]) -> tf.Tensor:
    # Grappler regroups a chain of additions, but leaves a chain of subtractions alone.
    return -functools.reduce(operator.sub, terms[1:], -terms[0])


def _square(x: tf.Tensor) -> tf.Tensor:
    # The selection keeps XLA from fusing the product into the sum, which would round differently.
    return tf.where(tf.math.is_nan(x), x, x * x)


def _unchanged(x: tf.Tensor) -> tf.Tensor:
    return x


def _lowest(dtype: tf.DType) -> Any:
    return -math.inf if dtype.is_floating else dtype.min


def _larger(a: tf.Tensor, b: tf.Tensor) -> tf.Tensor:
    # Under XLA, `tf.maximum` can drop a NaN.
    return tf.where((a > b) | (a != a), a, b)


_largest = functools.partial(functools.reduce, _larger)
_smallest = functools.partial(functools.reduce, tf.minimum)


def _gradient(dy: tf.Tensor, x: tf.Tensor, dims: tuple[int, ...], pooling: Pooling) -> tf.Tensor:
    """Written in differentiable ops, so that second gradients follow."""

    def spread(per_block: tf.Tensor) -> tf.Tensor:
        # Not `tf.slice`, whose gradient stops at rank 6.
        return expand_tensor(per_block, dims)[tuple(slice(size) for size in sizes_of(x))]

    # Half precision cannot count a large block.
    wide = wide_type(x.dtype)
    values = tf.cast(x, wide)
    share = tf.cast(dy, wide) / tf.cast(_block_sizes(x, dict(enumerate(dims))), wide)
    if pooling == "mean":
        return spread(tf.cast(share, x.dtype))
    if pooling == "max":
        highest = _pool(tf.stop_gradient(values), dims=dims, pooling="max")
        slope = tf.cast(values == spread(highest), wide)
        scale = _pool(slope, dims=dims, pooling="mean")
    else:
        slope, scale = values, block_pool(values, dims, "l2")
    return tf.cast(slope * spread(tf.math.divide_no_nan(share, scale)), x.dtype)


def wide_type(dtype: tf.DType) -> tf.DType:
    """The type to compute in: float32 for half precision."""
    return tf.float64 if dtype == tf.float64 else tf.float32
