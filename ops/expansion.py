"""Ops that grow each element into a block."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from pruner.ops._arguments import as_tensor, block_dims_for, check_indexable, sizes_of


def expand_tensor(x: Any, block_dims: Sequence[int]) -> tf.Tensor:
    """Turn each element into a block of copies: the Kronecker product with ones."""
    x = as_tensor("expand_tensor", "x", x)
    dims = block_dims_for("expand_tensor", block_dims, x.shape)
    shape = [size and size * dim for size, dim in zip(x.shape, dims, strict=True)]
    check_indexable("expand_tensor", f"block_dims {list(dims)} on shape {list(x.shape)}", shape)
    sizes = sizes_of(x)
    pairs = list(zip(sizes, dims, strict=True))
    x = tf.reshape(x, [n for size in sizes for n in (size, 1)])
    x = tf.broadcast_to(x, [n for pair in pairs for n in pair])
    return tf.ensure_shape(tf.reshape(x, [size * dim for size, dim in pairs]), shape)
