"""Fails if a private TensorFlow name that the ops use moves, or changes its meaning."""

import numpy as np
import tensorflow as tf

from pruner.ops import _internals
from tests.ops.helpers import assert_same, trace, traced


def test_slices_at_a_place_that_only_run_time_tells():
    def double_a_part(x, column):
        part = _internals.dynamic_slice(x, [1, column], [2, 2])
        assert part.shape == (2, 2)
        return _internals.dynamic_update_slice(x, 2 * part, [1, column])

    x = np.arange(12.0).reshape(3, 4)
    program = traced(double_a_part, x, np.int64(0), xla=True)
    for column in (0, 2):
        expected = x.copy()
        expected[1:, column : column + 2] *= 2
        assert_same(program(x, np.int64(column)), expected)


def test_tracing_for_xla_is_seen_inside_loops_too():
    seen = []

    def body(i):
        seen.append(_internals.tracing_for_xla())
        return [i + 1]

    for xla in (False, True):
        trace(lambda i: tf.while_loop(lambda i: i < 2, body, [i]), tf.TensorSpec([]), xla=xla)
    body(0)
    assert seen == [False, True, False]
