from fractions import Fraction

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

from pruner.ops import block_pool
from tests.ops import oracles
from tests.ops.helpers import (
    assert_gradient_matches_differences,
    gradient_of,
    random,
    static_shape,
)


def slopes(values, dims, pooling):
    x = tf.constant(values)
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = block_pool(x, dims, pooling)
    return tape.gradient(y, x).numpy().tolist()


@pytest.mark.slow
@settings(max_examples=25)
@given(
    st.lists(st.tuples(st.integers(0, 5), st.integers(1, 4)), max_size=3),
    st.sampled_from(list(oracles.POOLINGS)),
)
def test_pooling_matches_a_loop(axes, pooling):
    x, dims = random([size for size, _ in axes]), [dim for _, dim in axes]
    expected = oracles.block_pool(x, dims, pooling)
    np.testing.assert_allclose(block_pool(x, dims, pooling), expected, atol=1e-12, strict=True)
    assert_gradient_matches_differences(lambda x: block_pool(x, dims, pooling), x)


def test_rank_8_with_edge_blocks_has_second_gradients():
    x, dims = random([3] * 8), [2] * 8
    expected = oracles.block_pool(x, dims, "mean")
    np.testing.assert_allclose(block_pool(x, dims), expected, atol=1e-12)
    assert_gradient_matches_differences(gradient_of(lambda x: block_pool(x, dims)), x)


@pytest.mark.parametrize("pooling", oracles.POOLINGS)
def test_long_blocks(pooling):
    x = random([2, 700], np.float32)
    expected = oracles.block_pool(x, [5, 300], pooling)
    np.testing.assert_allclose(block_pool(x, [5, 300], pooling), expected, rtol=1e-6)


def test_max_shares_a_tied_gradient():
    assert slopes([2.0, 1.0, 2.0, -3.0, -3.0], [3], "max") == [0.5, 0, 0.5, 0.5, 0.5]


def test_l2_has_no_gradient_at_an_all_zero_block():
    assert slopes([0.0, 0.0, 2.0, -2.0], [2], "l2") == [0, 0, 0.5, -0.5]


def test_static_shape():
    spec = tf.TensorSpec([None, 7])
    assert static_shape(lambda x: block_pool(x, [2, 3]), spec) == [None, 3]


@pytest.mark.parametrize(
    ("dims", "pooling", "message"),
    [
        ([2], "mean", r"block_pool: block_dims .* shape \[None, 3\], got \[2\]"),
        ([2, 0], "mean", "one positive size"),
        ([2**70, 2], "mean", "too large to index"),
        ([2, 2], "median", "pooling must be mean, max or l2, got 'median'"),
    ],
)
def test_bad_arguments(dims, pooling, message):
    with pytest.raises(ValueError, match=message):
        static_shape(lambda x: block_pool(x, dims, pooling), tf.TensorSpec([None, 3]))


@pytest.mark.parametrize("dtype", [np.int8, np.int64, np.uint64])
@pytest.mark.parametrize("compiled", [False, True])
def test_the_mean_of_large_integers_is_exact(dtype, compiled):
    limits = np.iinfo(dtype)
    x = np.random.default_rng(0).integers(limits.min, limits.max, 43, dtype, endpoint=True)
    x[:5], x[5:10] = limits.max, limits.min
    blocks = [x[start : start + 5].tolist() for start in range(0, 43, 5)]
    pool = tf.function(block_pool, jit_compile=True) if compiled else block_pool
    expected = [int(Fraction(sum(block), len(block))) for block in blocks]
    assert pool(x, [5]).numpy().tolist() == expected
