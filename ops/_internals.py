"""The private names of TensorFlow that the ops use. `tf.raw_ops` has none of these."""

from collections.abc import Sequence

import tensorflow as tf
from tensorflow.compiler.tf2xla.ops import gen_xla_ops

from pruner.ops.shapes import Size, as_sizes, known


def tracing_for_xla() -> bool:
    """Whether the graph being traced will be compiled, so that it may use the ops below."""
    return not tf.executing_eagerly() and tf.__internal__.get_enclosing_xla_context() is not None


def dynamic_slice(x: tf.Tensor, start: Sequence[Size], sizes: Sequence[Size]) -> tf.Tensor:
    """As `tf.slice`, which XLA would compile anew for each `start` that comes from an argument."""
    part = gen_xla_ops.xla_dynamic_slice(x, as_sizes(start), as_sizes(sizes))
    part.set_shape(known(sizes))
    return part


def dynamic_update_slice(x: tf.Tensor, part: tf.Tensor, start: Sequence[Size]) -> tf.Tensor:
    """`x` with `part` written at `start`, in place where nothing else reads `x`."""
    return gen_xla_ops.xla_dynamic_update_slice(x, part, as_sizes(start))
