"""Checks on sizes that may be known only when a graph runs.

Each raises `ValueError` if it can tell already. Otherwise it returns guards: build the op under
`tf.control_dependencies(guards)`, as some of TensorFlow's kernels abort on sizes that overflow.
"""

import math
import re
from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

import tensorflow as tf

from pruner.ops._arguments import MOST_ELEMENTS
from pruner.ops.shapes import Size, known

Guards: TypeAlias = list[tf.Tensor]

# Growing a tensor that is in memory by no more than this cannot overflow an int64.
_SAFE_GROWTH = 1 << 20


def require(
    op: str, rule: str, conditions: Iterable[Any], got: str, sizes: Sequence[Size]
) -> Guards:
    """Enforce `rule`. An error shows `got` while tracing, and `sizes` at run time."""
    pending = []
    for condition in conditions:
        if tf.is_tensor(condition):
            pending.append(condition)
        elif not condition:
            raise ValueError(f"{op}: {rule}, got {got}")
    if not pending:
        return []
    holds = tf.reduce_all(pending)
    # The nodes' name carries the message, as a string constant has no GPU kernel.
    name = re.sub(r"\W+", "_", f"{op} {rule}")
    data = [tf.convert_to_tensor(sizes, tf.int64)]
    assertion = tf.raw_ops.Assert(condition=holds, data=data, summarize=len(sizes), name=name)
    with tf.control_dependencies([assertion]):
        # XLA drops assertions, but it does refuse to compile a range that runs backwards.
        return [tf.range(tf.cast(holds, tf.int32) - 1, name=name)]


def require_indexable(op: str, sizes: Sequence[Size], growth: Sequence[Size]) -> Guards:
    """The run-time half of `check_indexable`, for a tensor of `sizes` that grows by `growth`."""
    factors = [*sizes, *growth]
    surely_safe = None not in known(growth) and math.prod(growth) <= _SAFE_GROWTH
    if surely_safe or None not in known(factors):
        return []
    inexact = tf.cast(tf.convert_to_tensor(factors, tf.int64), tf.float64)
    fits = tf.reduce_prod(tf.maximum(inexact, 1)) <= MOST_ELEMENTS
    return require(op, "the output must be small enough to index", [fits], "", factors)


def withheld(sizes: Sequence[Size], guards: Guards) -> list[Size]:
    """The same sizes, but those known only at run time have no value unless the guards pass.

    XLA infers shapes before it meets a guard, and would abort on one that overflows.
    """
    zero = sum(tf.size(guard, tf.int64) for guard in guards)
    return [size + zero if tf.is_tensor(size) else size for size in sizes]
