"""What the ops' own gradients share."""

from collections.abc import Callable
from typing import TypeAlias

import tensorflow as tf

Function: TypeAlias = Callable[[tf.Tensor], tf.Tensor]


def with_gradient(x: tf.Tensor, forward: Function, backward: Function) -> tf.Tensor:
    """Return `forward(x)`, whose gradient is `backward(dy)`.

    Write `backward` in differentiable ops: second gradients then follow, in a SavedModel too.
    """
    if not (x.dtype.is_floating or x.dtype.is_complex):
        return forward(x)

    @tf.custom_gradient
    def op(x: tf.Tensor) -> tuple[tf.Tensor, Function]:
        # A tape would otherwise also record the steps of `forward`, and keep their results.
        y = forward(tf.stop_gradient(x) if tf.executing_eagerly() else x)
        return y, lambda dy: backward(tf.convert_to_tensor(dy))

    return op(x)


def is_half(dtype: tf.DType) -> bool:
    return dtype in (tf.float16, tf.bfloat16)


def widened(x: tf.Tensor) -> tf.Tensor:
    """Make `x` fit to be summed: adding ones stalls at 256 in bfloat16, and 2048 in float16."""
    return tf.cast(x, tf.float32) if is_half(x.dtype) else x
