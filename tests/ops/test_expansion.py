import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

from pruner import ops
from tests.ops import oracles
from tests.ops.helpers import (
    assert_gradient_matches_differences,
    assert_same,
    gradient_of,
    random,
    static_shape,
    traced,
)

matrix_shapes = st.tuples(st.integers(0, 4), st.integers(0, 4))


@given(st.lists(st.tuples(st.sampled_from([1, 2, 1, 2, 0]), st.integers(1, 3)), max_size=8))
def test_expand_tensor_matches_numpy(axes):
    x, dims = random([size for size, _ in axes]), [dim for _, dim in axes]
    assert_same(ops.expand_tensor(x, dims), oracles.expand_tensor(x, dims))
    assert_gradient_matches_differences(lambda x: ops.expand_tensor(x, dims), x)


def test_expand_tensor_at_rank_8_has_second_gradients_and_compiles():
    def expand(x):
        return ops.expand_tensor(x, [2] * 8)

    x = random([2] * 8)
    assert_gradient_matches_differences(gradient_of(expand), x)
    assert_same(traced(expand, x, xla=True)(x), np.kron(x, np.ones([2] * 8)))


@given(matrix_shapes, matrix_shapes)
def test_kronecker_product_matches_numpy(left, right):
    a, b = random(left), random(right, seed=1)
    assert_same(ops.kronecker_product(a, b), np.kron(a, b))
    assert_gradient_matches_differences(ops.kronecker_product, a, b)


def test_a_list_takes_the_type_of_the_other_factor():
    matrix = np.array([[1j, 2]])
    assert_same(ops.kronecker_product([[1, 2]], matrix), np.kron([[1, 2]], matrix))
    assert_same(ops.kronecker_product(matrix, [[1, 2]]), np.kron(matrix, [[1, 2]]))


def test_static_shapes():
    rows_unknown, empty = tf.TensorSpec([None, 3]), tf.TensorSpec([0, 2])
    assert static_shape(lambda x: ops.expand_tensor(x, [2, 4]), rows_unknown) == [None, 12]
    assert static_shape(ops.kronecker_product, rows_unknown, rows_unknown) == [None, 9]
    assert static_shape(ops.kronecker_product, rows_unknown, empty) == [0, 6]


@pytest.mark.parametrize(
    ("op", "argument", "message"),
    [
        (ops.expand_tensor, [2], r"expand_tensor: block_dims .* shape \[2, 3\], got \[2\]"),
        (ops.expand_tensor, [2, 0], "one positive size"),
        (ops.expand_tensor, [2, -1], "one positive size"),
        (ops.expand_tensor, [2, 2.0], "must be constant integers"),
        (ops.expand_tensor, [2**31, 2**31], "too large to index"),
        (ops.kronecker_product, [1.0, 2.0], r"matrices .* got float32 \[2, 3\] and float32 \[2\]"),
        (ops.kronecker_product, tf.ones([2, 2], tf.float64), "of one type"),
    ],
)
def test_bad_arguments(op, argument, message):
    with pytest.raises(ValueError, match=message):
        op(tf.ones([2, 3]), argument)
