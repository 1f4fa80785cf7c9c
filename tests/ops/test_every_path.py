"""Each op against NumPy on seeded random calls, in every way that it can be run.

Sizes of 0 and 1 are drawn often. The calls of one op share a graph, since XLA compiles one large
program faster than many small ones.
"""

import functools
import itertools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pytest
import tensorflow as tf

from pruner import ops
from pruner.ops import _blending, _overlap_add, dispatch
from tests.ops import oracles
from tests.ops.helpers import random, traced

pytestmark = pytest.mark.slow

SEED = 0
TYPES = [np.float64, np.float16, np.float32, np.uint16, np.float64, np.int32]
TOLERANCES = {np.float16: 4e-3, np.float32: 1e-5}


class Call(NamedTuple):
    op: Callable
    oracle: Callable
    inputs: list[np.ndarray]
    description: str


def call(op, oracle, shapes, dtype, *arguments):
    scale = 1 if np.issubdtype(dtype, np.floating) else 100
    arrays = [random(shape, seed=seed) * scale for seed, shape in enumerate(shapes)]
    inputs = [np.asarray(abs(x) if dtype == np.uint16 else x).astype(dtype) for x in arrays]
    return Call(
        lambda *xs: op(*xs, *arguments),
        lambda *xs: oracle(*xs, *arguments),
        inputs,
        f"{np.dtype(dtype)} {shapes} {arguments}",
    )


def draw(rng, count, choices=(0, 1, 1, 1, 2, 2, 2, 3, 3, 4)):
    return rng.choice(choices, count).tolist()


def tile_calls(rng):
    for rank, dtype in zip([3, 2, 0, 1, 4, 2], TYPES, strict=True):
        yield call(ops.tile, np.tile, [draw(rng, rank)], dtype, draw(rng, rank))
    yield call(ops.tile, np.tile, [[2, 1, 2]], np.float64, [2, 3, 2])  # Has its own gradient.


def tile_axis_calls(rng):
    def oracle(x, tiles, axis):
        return np.concatenate([np.take(x, [], axis), *[x] * tiles], axis)

    for tiles, dtype in zip([0, 2, 1, 3, 2, 1], TYPES, strict=True):
        rank = int(rng.integers(1, 4))
        axis = int(rng.integers(-rank, rank))
        yield call(ops.tile_axis, oracle, [draw(rng, rank)], dtype, tiles, axis)


def expand_size_calls(rng):
    def oracle(x, sizes):
        return np.broadcast_to(x, np.where(np.array(sizes) < 0, x.shape, sizes).astype(int))

    for rank, dtype in zip([4, 2, 0, 1, 3, 2], TYPES, strict=True):
        shape = draw(rng, rank, (0, 1, 1, 1, 1, 2))
        sizes = [int(rng.choice([-1, 1, 2, 3] if size == 1 else [-1, size])) for size in shape]
        yield call(ops.expand_size, oracle, [shape], dtype, sizes)


def expand_tensor_calls(rng):
    for rank, dtype in zip([3, 2, 0, 1, 4, 2], TYPES, strict=True):
        dims = draw(rng, rank, (1, 2, 3))
        yield call(ops.expand_tensor, oracles.expand_tensor, [draw(rng, rank)], dtype, dims)


def kronecker_product_calls(rng):
    for dtype in TYPES:
        yield call(ops.kronecker_product, np.kron, [draw(rng, 2), draw(rng, 2)], dtype)


def block_pool_calls(rng):
    pool = functools.partial(call, ops.block_pool, oracles.block_pool)
    poolings = ["l2", "mean", "max", "max", "mean", "mean"]
    for rank, dtype, pooling in zip([2, 1, 2, 1, 0, 2], TYPES, poolings, strict=True):
        yield pool([draw(rng, rank, (1, 2, 3, 5))], dtype, draw(rng, rank, (1, 2, 3, 7)), pooling)
    yield pool([[0, 3]], np.float32, [2, 2], "max")
    yield pool([[20]], np.float32, [17], "mean")  # Is summed in two levels.


def patch_settings(rng):
    """A volume's shape and the windows on it, for each way in which patches are copied."""
    ksizes, ones = draw(rng, 3, (1, 2, 3)), [1, 1, 1]
    for strides, padding, rates in [
        (ones, "SAME", draw(rng, 3, (1, 2))),  # The gradient is a sum of shifted copies.
        (ksizes, "SAME", ones),  # A transpose, with padding.
        (ksizes, "VALID", ones),  # A transpose, with cropping.
        (draw(rng, 3, (1, 2, 5)), "SAME", ones),
        (draw(rng, 3, (1, 2, 5)), "VALID", draw(rng, 3, (1, 2))),
    ]:
        spans = (np.array(ksizes) - 1) * rates + 1
        least = spans if padding == "VALID" or strides is ones else 1
        lengths = np.add(least, draw(rng, 3, (0, 0, 1, 3))).tolist()
        batch, channels = draw(rng, 2, (1, 2))
        yield [batch, *lengths, channels], ksizes, strides, padding, rates
    yield [1, 5, 1, 6, 1], [1, 1, 4], [3, 1, 2], "VALID", ones  # Skips lines, and copies pairs.
    yield np.where(np.arange(5) == rng.integers(5), 0, 2).tolist(), [2, 2, 2], ones, "SAME", ones


def extract_volume_patches_calls(rng):
    op, oracle = ops.extract_volume_patches, oracles.extract_volume_patches
    for (shape, *windows), dtype in zip(patch_settings(rng), itertools.cycle(TYPES), strict=False):
        yield call(op, oracle, [shape], dtype, *windows)


def fold_volume_patches_calls(rng):
    op, oracle = ops.fold_volume_patches, oracles.fold_volume_patches
    types, reductions = itertools.cycle(TYPES), itertools.cycle(["sum", "mean"])
    for shape, *windows in patch_settings(rng):
        patches = oracles.extract_volume_patches(np.zeros(shape), *windows)
        yield call(op, oracle, [patches.shape], next(types), shape, *windows, next(reductions))


def sliding_window_calls(rng):
    def model(windows):
        return windows[:, ::-1, ::-1, ::-1] + 1

    def op(volume, ksizes, strides, blend, batch_size):
        volume = tf.ensure_shape(volume, [None, None, None, None, 2])
        return ops.sliding_window(
            model, volume, ksizes, strides, blend=blend, batch_size=batch_size
        )

    def oracle(volume, ksizes, strides, blend, _):
        return oracles.sliding_window(model, volume, ksizes, strides, blend)

    # One window, and then fewer windows than a batch, a whole batch, and a batch and a part.
    for count, batch_size in [(1, 1), (1, 4), (2, 3), (2, 2), (6, 4), (6, 1)]:
        ksizes = draw(rng, 3, (1, 2, 3, 4))
        strides = [int(rng.integers(1, size + 1)) for size in ksizes]
        batch, *counts = rng.permutation([1, 1, *((2, 3) if count == 6 else (1, count))]).tolist()
        lengths = [
            int(rng.integers(1, size + 1) if n == 1 else size + (n - 1) * stride - stride // 2)
            for n, size, stride in zip(counts, ksizes, strides, strict=True)
        ]
        settings = ksizes, strides, str(rng.choice(["gaussian", "mean"])), batch_size
        yield call(op, oracle, [[batch, *lengths, 2]], np.float32, *settings)


OPS = [name for name in ops.__all__ if name.islower()]


def calls_of(name):
    return list(globals()[f"{name}_calls"](np.random.default_rng(SEED)))


def slope_weights(shape):
    return random(shape, seed=7)


def run_calls(calls, with_gradients, *flat_inputs):
    """For each call, its output and the gradients of a weighted sum of that output."""
    results, remaining = [], iter(flat_inputs)
    for one in calls:
        inputs = [next(remaining) for _ in one.inputs]
        watched = inputs if with_gradients and inputs[0].dtype.is_floating else []
        with tf.GradientTape() as tape:
            tape.watch(watched)
            y = one.op(*inputs)
        weights = tf.cast(slope_weights(one.oracle(*one.inputs).shape), y.dtype)
        results.append((y, tape.gradient(y, watched, weights) if watched else []))
    return results


def assert_matches_numpy(one, output, gradients):
    expected, tolerance = one.oracle(*one.inputs), TOLERANCES.get(one.inputs[0].dtype.type, 1e-9)
    assert (output.shape, output.dtype) == (expected.shape, one.inputs[0].dtype), one.description
    np.testing.assert_allclose(output, expected, tolerance, tolerance, err_msg=one.description)
    if not gradients:
        return
    directions = [random(x.shape, seed=8) for x in one.inputs]

    def loss(distance):
        moved = [x + distance * d for x, d in zip(one.inputs, directions, strict=True)]
        return np.sum(one.oracle(*map(np.asarray, moved)) * slope_weights(expected.shape))

    slope = sum(np.sum(g.numpy() * d) for g, d in zip(gradients, directions, strict=True))
    difference = (loss(1e-6) - loss(-1e-6)) / 2e-6
    np.testing.assert_allclose(slope, difference, 1e-6, max(tolerance, 1e-7), True, one.description)


def check(name, prepare=lambda run, inputs: run):
    calls = calls_of(name)
    inputs = [tf.constant(x) for one in calls for x in one.inputs]
    run = prepare(functools.partial(run_calls, calls, name != "sliding_window"), inputs)
    for one, (output, gradients) in zip(calls, run(*inputs), strict=True):
        assert_matches_numpy(one, output, gradients)


@pytest.fixture
def programs(monkeypatch):
    """Makes every tensor count as large enough to compile, and counts programs from 0."""
    compilations = dispatch.Compilations(limit=512)
    for module in (dispatch, _blending, _overlap_add):
        monkeypatch.setattr(module, "SMALLEST_COMPILED", 1)
        monkeypatch.setattr(module, "compilations", compilations)
    return compilations


def graph(known_sizes, xla):
    return lambda run, inputs: traced(run, *inputs, known_sizes=known_sizes, xla=xla)


@pytest.mark.parametrize("name", OPS)
def test_eagerly(name):
    check(name)


@pytest.mark.parametrize("name", OPS)
@pytest.mark.parametrize("known_sizes", [True, False], ids=["known sizes", "unknown sizes"])
@pytest.mark.parametrize("xla", [False, True], ids=["graph", "xla"])
def test_in_a_graph(name, known_sizes, xla):
    check(name, graph(known_sizes, xla))


@pytest.mark.parametrize("name", ["block_pool", "extract_volume_patches", "sliding_window"])
def test_the_programs_compiled_for_large_tensors(name, programs):
    check(name)
    assert len(programs) > 0
    if name == "extract_volume_patches":  # Its gradient calls the program from a graph too.
        check(name, graph(known_sizes=True, xla=False))


def test_the_graph_that_replaces_a_frequent_eager_call(monkeypatch):
    monkeypatch.setattr(dispatch, "_CALLS_BEFORE_TRACING", 0)
    check("block_pool")
