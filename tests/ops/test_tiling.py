import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

from pruner import ops
from tests.ops.helpers import (
    assert_gradient_matches_differences,
    assert_same,
    gradient_of,
    random,
    static_shape,
    trace,
    traced,
)

COUNT = tf.TensorSpec([], tf.int32)


def axes(sizes, counts):
    """A shape and a count for each of its axes."""
    pairs = st.lists(st.tuples(sizes, counts), max_size=8)
    return pairs.map(lambda pairs: ([size for size, _ in pairs], [count for _, count in pairs]))


@pytest.mark.slow
@given(axes(st.sampled_from([1, 2, 1, 2, 0]), st.sampled_from([1, 2, 1, 2, 3, 0])))
def test_tile_matches_numpy(axes):
    shape, reps = axes
    x = random(shape)
    assert_same(ops.tile(x, reps), np.tile(x, reps))
    assert_gradient_matches_differences(lambda x: ops.tile(x, reps), x)


@given(st.lists(st.integers(0, 3), min_size=1, max_size=8), st.integers(0, 3), st.data())
def test_tile_axis_matches_concatenation(shape, tiles, data):
    x, axis = random(shape), data.draw(st.integers(-len(shape), len(shape) - 1))
    expected = np.concatenate([np.take(x, [], axis), *[x] * tiles], axis)
    assert_same(ops.tile_axis(x, tiles, axis), expected)
    assert_same(ops.tile_axis(x, tf.constant([tiles]), np.array(axis)), expected)


@given(axes(st.sampled_from([1, 1, 1, 2, 0]), st.integers(1, 3)), st.booleans())
def test_expand_size_matches_broadcasting(axes, spell_out):
    shape, grown = axes
    target = [new if old == 1 else old for old, new in zip(shape, grown, strict=True)]
    sizes = [new if spell_out or new != old else -1 for old, new in zip(shape, target, strict=True)]
    x = random(shape)
    assert_same(ops.expand_size(x, sizes), np.broadcast_to(x, target))
    assert_gradient_matches_differences(lambda x: ops.expand_size(x, sizes), x)


@pytest.mark.parametrize(
    "op", [lambda x: ops.tile(x, [2] * 8), lambda x: ops.expand_size(x, [2] * 8)]
)
def test_rank_8_has_second_gradients_and_compiles(op):
    x = random([1, 2] * 4)
    assert_gradient_matches_differences(gradient_of(op), x)
    assert_same(traced(op, x, xla=True)(x), op(x).numpy())


@pytest.mark.slow
@pytest.mark.parametrize("xla", [False, True])
def test_arguments_known_only_at_run_time(xla):
    x = random([2, 1, 3])

    def run(x, tiles, axis, sizes):
        with tf.GradientTape() as tape:
            tape.watch(x)
            tiled = ops.tile_axis(x, tiles, axis)
        return tiled, tape.gradient(tiled, x), ops.tile(x, abs(sizes)), ops.expand_size(x, sizes)

    sizes = np.array([-1, 4, 3], np.int32)
    graph = traced(run, x, np.array([0]), np.int32(0), sizes, xla=xla)
    for tiles, axis, reps in [(2, -1, [1, 1, 2]), (3, 0, [3, 1, 1]), (0, 1, [1, 0, 1])]:
        along_axis, gradient, tiled, expanded = graph(x, np.array([tiles]), np.int32(axis), sizes)
        assert_same(along_axis, np.tile(x, reps))
        assert_same(gradient, np.full_like(x, tiles))
        assert_same(tiled, np.tile(x, abs(sizes)))
        assert_same(expanded, np.repeat(x, 4, 1))


def test_variables_serve_as_input_and_count():
    x, tiles = tf.Variable([1.0, 2.0]), tf.Variable(3)
    with tf.GradientTape() as tape:
        y = ops.tile_axis(x, tiles)
    assert tape.gradient(y, x).numpy().tolist() == [3, 3]
    assert ops.tile(x, tf.Variable([2])).shape == [4]


@pytest.mark.parametrize(
    ("op", "shape", "expected"),
    [
        (lambda x, n: ops.tile(x, [2, 3, 0]), [None, 2, None], [None, 6, 0]),
        (lambda x, n: ops.tile(x, [2, n, n]), [2, 3, 0], [4, None, 0]),
        (lambda x, n: ops.tile(x, tf.stack([2, n])), [2, 3], [4, None]),
        (lambda x, n: ops.tile(x, tf.constant([2, 3])), [2, 3], [4, 9]),
        (lambda x, n: ops.tile_axis(x, n, -2), [2, 3, 4], [2, None, 4]),
        (lambda x, n: ops.tile_axis(x, 2, n), [2, 3], [None, None]),
        (lambda x, n: ops.tile_axis(x, 2, n), [3], [6]),
        (lambda x, n: ops.tile_axis(x, 1, n), [2, 3], [2, 3]),
        (lambda x, n: ops.expand_size(x, [-1, 4, 5]), [None, None, 1], [None, 4, 5]),
        (lambda x, n: ops.expand_size(x, [n, n, n]), [3, 1, None], [3, None, None]),
    ],
)
def test_static_shapes(op, shape, expected):
    assert static_shape(op, tf.TensorSpec(shape), COUNT) == expected


@pytest.mark.parametrize("dtype", [tf.float16, tf.bfloat16])
def test_half_precision_gradients_count_thousands_of_copies(dtype):
    x = tf.ones([1, 2], dtype)
    for op in (ops.tile, ops.expand_tensor):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = op(x, [16384, 1])
        assert tf.cast(tape.gradient(y, x), tf.int32).numpy().tolist() == [[16384, 16384]]


@pytest.mark.parametrize(
    ("op", "arguments", "message"),
    [
        (ops.tile, [[2]], r"tile: reps needs one integer for each axis of shape \[2, 1\]"),
        (ops.tile, [2], "tile: reps needs one integer"),
        (ops.tile, [[2, -1]], r"reps must not be negative, got reps \[2, -1\] on shape \[2, 1\]"),
        (ops.tile, [[2, 1.5]], "tile: each of reps must be one integer, got 1.5"),
        (ops.tile, [[2**40, 2**40]], "too large to index"),
        (ops.tile, [[0, 2**70]], "too large to index"),
        (ops.tile_axis, [-1], "tile_axis: tiles must not be negative"),
        (ops.tile_axis, [2, 2], r"axis must be an axis of x, got .* axis 2 on shape \[2, 1\]"),
        (ops.tile_axis, [2, -3], "axis must be an axis of x"),
        (ops.tile_axis, [np.array([2, 2])], "tiles must be one integer"),
        (ops.tile_axis, [2**63], "too large to index"),
        (ops.expand_size, [[2, 3, 4]], "expand_size: sizes needs one integer for each axis"),
        (ops.expand_size, [[4, 3]], r"only axes of size 1.*got sizes \[4, 3\] on shape \[2, 1\]"),
        (ops.expand_size, [[1, 1]], "only axes of size 1"),
        (ops.expand_size, [[2, 0]], "only to a positive size"),
        (ops.expand_size, [[2, -2]], "only to a positive size"),
        (ops.expand_size, [[2, 2**62]], "too large to index"),
    ],
)
def test_bad_arguments(op, arguments, message):
    with pytest.raises(ValueError, match=message):
        op(tf.ones([2, 1]), *arguments)


def test_a_scalar_has_no_axis_to_tile():
    with pytest.raises(ValueError, match="axis must be an axis of x"):
        ops.tile_axis(1.0, 2)


@pytest.mark.parametrize("xla", [False, True])
@pytest.mark.parametrize(
    ("op", "argument", "node"),
    [
        (ops.tile, [-1, 1], "reps_must_not_be_negative"),
        (ops.tile, [2**62, 1], "small_enough_to_index"),
        (lambda x, pair: ops.tile_axis(x, pair[0], pair[1]), [2, 2], "axis_must_be_an_axis"),
        (ops.expand_size, [8, 3], "only_axes_of_size_1"),
    ],
)
def test_bad_arguments_at_run_time(op, argument, node, xla):
    graph = trace(op, tf.TensorSpec([None, None]), tf.TensorSpec([2], tf.int64), xla=xla)
    with pytest.raises(tf.errors.InvalidArgumentError, match=node):
        graph(tf.ones([4, 1]), tf.constant(argument, tf.int64))
