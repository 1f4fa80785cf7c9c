from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

import pruner
from pruner import BlockSparseDense, PrunerError, PruningWarning
from tests.pruner.inference.sparse_models import dense_model, random_input, sparsify

ROOT = Path(__file__).parents[4]
VERSION_1 = Path(__file__).with_name("version-1.keras")


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-4)


def ragged_dense(**options):
    """Edge blocks on both axes, and columns that keep different numbers of blocks."""
    return dense_model(22, 19, (4, 3), 0.7, **options).layers[0]


def by_numpy(dense, x):
    return x @ dense.kernel.numpy() + dense.bias.numpy()


@settings(max_examples=25)
@given(
    shape=st.tuples(st.integers(1, 24), st.integers(1, 24)),
    block=st.tuples(st.integers(1, 8), st.integers(1, 8)),
    sparsity=st.sampled_from([0.5, 0.8, 0, 1]),
    leading=st.sampled_from([(1,), (3,), (2, 3), (0,)]),
    told=st.booleans(),
)
def test_outputs_equal_numpys(shape, block, sparsity, leading, told):
    dense = dense_model(*shape, block, sparsity).layers[0]
    layer = BlockSparseDense.from_dense(dense, block if told else None)
    x = random_input(*leading, shape[0])
    assert_close(layer(x), by_numpy(dense, x))


def test_an_unbalanced_mask_is_found_and_stored_without_padding():
    dense = dense_model(256, 128, (16, 8), 0.7, use_bias=False).layers[0]
    layer = BlockSparseDense.from_dense(dense)
    assert layer.block == (16, 8)
    assert len(layer.get_config()["groups"]) > 3
    stored = sum(np.prod(w.shape) for w in layer.weights if w.dtype == "float32")
    assert stored == np.count_nonzero(dense.kernel.numpy())


@pytest.mark.parametrize("jit_compile", [False, True])
@pytest.mark.parametrize("known_batch", [False, True])
def test_compiled_for_small_and_large_batches(jit_compile, known_batch):
    dense = dense_model(62, 79, (32, 4), 0.3).layers[0]
    layer = BlockSparseDense.from_dense(dense)
    signature = None if known_batch else [tf.TensorSpec((None, None, 62))]
    run = tf.function(layer.__call__, input_signature=signature, jit_compile=jit_compile)
    for x in (random_input(1, 2, 62), random_input(50, 50, 62)):
        assert_close(run(x), by_numpy(dense, x))


def test_the_input_gradient_equals_the_dense_layers():
    dense = ragged_dense()
    layer, x = BlockSparseDense.from_dense(dense), tf.constant(random_input(1, 22))
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = layer(x)
    assert_close(tape.gradient(y, x)[0], dense.kernel.numpy().sum(axis=1))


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


def test_conversion_replaces_only_the_layers_that_pay(tmp_path):
    def part(name, units, block, sparsity=0.9):
        layers = [keras.Input((1024,)), keras.layers.Dense(units, "tanh", name="dense")]
        return sparsify(keras.Sequential(layers, name=name), block, sparsity)

    shared = part("shared", 1024, (32, 32))
    others = [
        part("narrow", 1024, (32, 4)),
        part("half", 1024, (32, 32), 0.5),
        part("small", 64, (32, 32)),
    ]
    inputs = keras.Input((1024,), name="x")
    hidden = shared(shared(inputs))
    model = keras.Model({"x": inputs}, {other.name: other(hidden) for other in others})

    fast = pruner.to_block_sparse(model)
    fast.save(tmp_path / "fast.keras")
    kinds = {layer.name: type(layer.layers[0]).__name__ for layer in fast.layers[1:]}
    assert kinds == {"shared": "BlockSparseDense", **{other.name: "Dense" for other in others}}
    assert type(shared.layers[0]) is keras.layers.Dense
    x = {"x": random_input(2, 1024)}
    tf.nest.map_structure(
        assert_close, keras.saving.load_model(tmp_path / "fast.keras")(x), model(x)
    )


def test_the_shipped_recipe_converts_to_one_group():
    model = dense_model(1024, 1024, (1, 1), 0)
    pruner.prune_model(model, pruner.Recipe.from_yaml(ROOT / "configs/block-sparse-dense.yaml"))
    config = pruner.to_block_sparse(model).layers[0].get_config()
    assert (config["block"], config["groups"]) == ([32, 32], [[32, 3]])


def test_conversion_says_when_nothing_pays_or_it_cannot_see_the_layers():
    with pytest.warns(PruningWarning, match=r"block: \[32, 32\]"):
        pruner.to_block_sparse(dense_model(8, 8, (4, 4)))

    class Subclassed(keras.Model):
        pass

    with pytest.raises(PrunerError, match="from_dense"):
        pruner.to_block_sparse(Subclassed())
