from pathlib import Path
from unittest import mock

import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

from pruner import BlockSparseDense, PrunerError
from pruner.inference.block_sparse.convolution import BlockSparseConv
from pruner.inference.block_sparse.einsum import BlockSparseEinsumDense
from tests.pruner.inference.sparse_models import dense_model, random_input, sparsify

VERSION_1 = Path(__file__).with_name("version-1.keras")


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-4)


def ragged_dense(**options):
    """Edge blocks on both axes, and columns that keep different numbers of blocks."""
    return dense_model(22, 19, (4, 3), 0.7, **options).layers[0]


def by_numpy(dense, x):
    return x @ dense.kernel.numpy() + dense.bias.numpy()


@pytest.mark.slow
@settings(max_examples=25)
@given(
    shape=st.tuples(st.sampled_from([50, 32, 7, 1]), st.integers(1, 24)),
    block=st.tuples(st.sampled_from([16, 17, 1, 3, 8]), st.integers(1, 8)),
    sparsity=st.sampled_from([0.5, 0.8, 0, 1]),
    leading=st.sampled_from([(1,), (3,), (2, 3), (0,), (301,)]),
    told=st.booleans(),
)
def test_outputs_equal_numpys(shape, block, sparsity, leading, told):
    dense = dense_model(*shape, block, sparsity).layers[0]
    layer = BlockSparseDense.from_dense(dense, block if told else None)
    x = random_input(*leading, shape[0])
    assert_close(layer(x), by_numpy(dense, x))


def test_an_unbalanced_mask_is_found_and_stored_in_a_few_groups_with_little_padding():
    dense = dense_model(512, 256, (4, 2), 0.9, use_bias=False).layers[0]
    kernel = dense.kernel.numpy()
    layer = BlockSparseDense.from_dense(dense)
    assert layer.block == (4, 2)
    assert len(set(np.count_nonzero(kernel, axis=0))) > 12
    assert 2 <= len(layer.get_config()["groups"]) <= 4
    stored = sum(np.prod(w.shape) for w in layer.weights if w.dtype == "float32")
    assert stored < 1.25 * np.count_nonzero(kernel)
    np.testing.assert_array_equal(layer.kernel, kernel)


@pytest.mark.slow
@pytest.mark.parametrize("jit_compile", [False, True])
@pytest.mark.parametrize("known_batch", [False, True])
@pytest.mark.parametrize("height", [8, 32], ids=["by columns", "by tokens"])
def test_compiled_for_small_and_large_batches(jit_compile, known_batch, height):
    dense = dense_model(62, 283, (height, 4), 0.5).layers[0]
    layer = BlockSparseDense.from_dense(dense)
    signature = None if known_batch else [tf.TensorSpec((None, None, 62))]
    run = tf.function(layer.__call__, input_signature=signature, jit_compile=jit_compile)
    for x in (random_input(1, 2, 62), random_input(7, 143, 62)):
        assert_close(run(x), by_numpy(dense, x))


@pytest.mark.slow
def test_a_prime_count_of_columns_takes_no_more_steps_than_the_next_round_one():
    def products(columns):
        layer = BlockSparseDense.from_dense(dense_model(8, columns, (8, 1), 0).layers[0], (8, 1))
        with mock.patch.object(tf, "matmul", wraps=tf.matmul) as matmul:
            layer(random_input(4096, 8))
        return matmul.call_count

    assert 1 < products(47) <= products(48) < 24


@pytest.mark.slow
@pytest.mark.parametrize("height", [4, 16])
def test_the_input_gradient_equals_the_dense_layers(height):
    dense = dense_model(40, 19, (height, 3), 0.7).layers[0]
    layer = BlockSparseDense.from_dense(dense, (height, 3))

    @tf.function(input_signature=[tf.TensorSpec((None, 40))])
    def gradient(x):
        return tf.convert_to_tensor(tf.gradients(layer(x), x)[0])

    for tokens in (1, 301):
        assert_close(gradient(random_input(tokens, 40))[-1], dense.kernel.numpy().sum(axis=1))


@pytest.mark.parametrize("policy", ["mixed_float16", "bfloat16", "float64"])
def test_the_dtype_policy_carries_over(policy):
    dense, x = ragged_dense(dtype=policy), random_input(3, 22)
    y, expected = BlockSparseDense.from_dense(dense)(x), dense(x)
    assert y.dtype == expected.dtype
    np.testing.assert_allclose(tf.cast(y, "float32"), tf.cast(expected, "float32"), atol=0.03)


@pytest.mark.parametrize(
    "options",
    [{"activation": "gelu"}, {"use_bias": False, "activation": keras.layers.LeakyReLU(0.1)}],
)
@pytest.mark.parametrize("frozen", ["never", "before", "after"])
def test_keras_round_trip(tmp_path, options, frozen):
    dense, x = ragged_dense(**options), random_input(5, 22)
    dense.trainable = frozen != "before"
    model = keras.Sequential([keras.Input((22,)), BlockSparseDense.from_dense(dense)])
    if frozen == "after":
        model.trainable = False
    model.save(tmp_path / "model.keras")
    assert_close(keras.saving.load_model(tmp_path / "model.keras")(x), dense(x))


@pytest.mark.slow
def test_saved_model_round_trip(tmp_path):
    dense, x = ragged_dense(), random_input(5, 22)
    model = keras.Sequential([keras.Input((22,)), BlockSparseDense.from_dense(dense)])
    model.export(tmp_path / "saved", verbose=False)
    loaded = tf.saved_model.load(tmp_path / "saved")
    assert_close(loaded.serve(x), by_numpy(dense, x))


def test_version_1_still_loads():
    kernel = np.arange(1.0, 36).reshape(5, 7)
    kernel *= np.kron([[1, 0, 0], [1, 0, 1], [1, 0, 0]], np.ones((2, 3)))[:5, :7]
    x = random_input(4, 5)
    assert_close(keras.saving.load_model(VERSION_1)(x), np.maximum(x @ kernel + np.arange(7), 0))


def test_a_newer_version_is_refused():
    config = BlockSparseDense.from_dense(ragged_dense()).get_config()
    with pytest.raises(PrunerError, match="version 2"):
        BlockSparseDense.from_config({**config, "format_version": 2})


def test_what_is_no_plain_dense_layer_is_refused():
    class Scaled(keras.layers.Dense):
        pass

    subclassed, quantized = Scaled(4), ragged_dense()
    subclassed.build((1, 4))
    quantized.quantize("int8")
    for layer in (keras.layers.Dense(4), subclassed, quantized, np.ones((4, 4))):
        with pytest.raises(PrunerError, match="expected a built"):
            BlockSparseDense.from_dense(layer)
    with pytest.raises(PrunerError, match="sizes must be positive"):
        BlockSparseDense.from_dense(ragged_dense(), (0, 4))


def with_random_blocks(layer, x):
    layer(x)
    return sparsify(layer, (2, 3), 0.5)


def assert_stands_in_for(kind, dense, x):
    layer = kind.from_dense(with_random_blocks(dense, x))
    assert_close(layer(x), dense(x))
    np.testing.assert_array_equal(layer.kernel, dense.kernel)
    assert layer.compute_output_shape(x.shape) == dense(x).shape
    assert layer.supports_masking == dense.supports_masking

    loaded = keras.saving.deserialize_keras_object(keras.saving.serialize_keras_object(layer))
    loaded.set_weights(layer.get_weights())
    assert_close(loaded(x), dense(x))


@pytest.mark.parametrize(
    ("equation", "output_shape", "bias_axes", "activation"),
    [
        ("abcd,de->abce", (None, 4, 7), "e", "gelu"),
        ("abcd,cde->abe", (None, 7), "e", "softmax"),
        ("abcd,dce->abe", (None, 7), None, None),
        ("abcd,def->abcef", (None, 4, 2, 5), "ef", None),
        ("abcd,edf->abcef", (None, 4, 2, 5), "f", "relu"),
        ("abcd,def->afbce", (5, 3, 4, 2), "fe", "softmax"),
        ("abcd,ce->abed", (None, 4, 6), "e", None),
        ("abcd,de->abce", (3, 4, 7), "be", None),
        ("abcd,de->abce", (3, 4, 4), "c", None),
        ("...d,de->...e", 7, "e", None),
        ("ab...,be->ae...", 6, "e", "softmax"),
    ],
)
def test_einsum_layers_give_the_outputs_of_keras(equation, output_shape, bias_axes, activation):
    dense = keras.layers.EinsumDense(equation, output_shape, activation, bias_axes)
    assert_stands_in_for(BlockSparseEinsumDense, dense, random_input(2, 3, 4, 6))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (keras.layers.Conv1D, {"padding": "causal", "dilation_rate": 2}),
        (keras.layers.Conv1D, {"strides": 3, "use_bias": False}),
        (keras.layers.Conv2D, {"activation": "softmax"}),
        (keras.layers.Conv2D, {"strides": (2, 3), "padding": "same"}),
        (
            keras.layers.Conv2D,
            {"strides": 2, "data_format": "channels_first", "activation": "softmax"},
        ),
        (keras.layers.Conv3D, {"strides": 2, "activation": "relu"}),
    ],
)
def test_pointwise_convolutions_give_the_outputs_of_keras(kind, options):
    dense = kind(7, 1, **options)
    assert_stands_in_for(BlockSparseConv, dense, random_input(2, *[5, 8, 3][: dense.rank], 6))
