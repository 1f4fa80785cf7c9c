"""Ops that grow each element into a block."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from pruner.ops._arguments import as_tensor, block_dims_for, check_indexable, check_numbers
from pruner.ops._copies import repeat_elements
from pruner.ops._gradients import widened
from pruner.ops.shapes import known, sizes_of


def expand_tensor(x: Any, block_dims: Sequence[int]) -> tf.Tensor:
    """Turn each element into a block of copies: the Kronecker product with ones.

    >>> expand_tensor([[1, 2]], [2, 2]).numpy().tolist()
    [[1, 1, 2, 2], [1, 1, 2, 2]]
    """
    op = "expand_tensor"
    x = as_tensor(op, "x", x)
    dims = block_dims_for(op, block_dims, x.shape)
    check_indexable(op, f"block_dims {list(dims)} on shape {list(x.shape)}", [*x.shape, *dims])
    return repeat_elements(x, dims)


def kronecker_product(a: Any, b: Any) -> tf.Tensor:
    """The matrix whose block `(i, j)` is `a[i, j] * b`.

    >>> kronecker_product([[1, 10]], [[1, 2], [3, 4]]).numpy().tolist()
    [[1, 2, 10, 20], [3, 4, 30, 40]]
    """
    op = "kronecker_product"
    a = as_tensor(op, "a", a, dtype_hint=getattr(b, "dtype", None))
    b = as_tensor(op, "b", b, dtype_hint=a.dtype)
    got = f"{a.dtype.name} {list(a.shape)} and {b.dtype.name} {list(b.shape)}"
    if a.shape.rank != 2 or b.shape.rank != 2 or a.dtype != b.dtype:
        raise ValueError(f"{op}: a and b must be matrices of one type, got {got}")
    check_numbers(op, "a and b", a)
    check_indexable(op, got, [*a.shape, *b.shape])
    (m, n), (p, q) = sizes_of(a), sizes_of(b)
    shape = [0 if 0 in known(pair) else pair[0] * pair[1] for pair in ((m, p), (n, q))]
    if 0 in known(shape):
        # TensorFlow's graph optimiser kills the process on a broadcast product of empty tensors.
        return tf.reshape(tf.concat([a[:0, :0], b[:0, :0]], axis=0), shape)
    # Wide, for the sums in the gradient; the product of two halves rounds the same either way.
    blocks = tf.reshape(widened(a), [m, 1, n, 1]) * tf.reshape(widened(b), [1, p, 1, q])
    return tf.cast(tf.reshape(blocks, shape), a.dtype)
