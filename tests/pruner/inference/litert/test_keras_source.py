"""Ordinary Keras models export, and are left as they were."""

import importlib
import warnings

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import pruner
from pruner import PrunerError, PruningWarning
from tests.pruner.inference.litert.files import assert_close, assert_file_matches, run_file
from tests.pruner.inference.sparse_models import random_input, sparsify

pytestmark = pytest.mark.usefixtures("exporting")


def sequential(shape, *parts, sparsity=0):
    return sparsify(keras.Sequential([keras.Input(shape), *parts]), (4, 1), sparsity)


@pytest.mark.slow
@pytest.mark.parametrize("policy", ["mixed_float16", "mixed_bfloat16", "bfloat16", "float16"])
def test_any_float_policy_exports_in_float32(policy):
    def network(dtype):
        x = keras.Input((4, 8))
        y = layers.LayerNormalization(dtype=dtype)(layers.Dense(8, "relu", dtype=dtype)(x))
        y = layers.MultiHeadAttention(2, 4, dtype=dtype)(y, y)
        return keras.Model(x, layers.Activation("tanh", dtype=dtype)(y))

    model, reference = sparsify(network(policy), (1, 1), 0), network("float32")
    reference.set_weights([weight.astype("float32") for weight in model.get_weights()])
    x = random_input(2, 4, 8)
    before = model(x).numpy()
    pruner.export_litert(model, "m.tflite")
    assert_file_matches(reference)
    np.testing.assert_array_equal(model(x).numpy(), before, strict=True)


@pytest.mark.slow
@pytest.mark.parametrize(
    "make",
    [
        lambda: layers.GRU(4, stateful=True),
        lambda: layers.Bidirectional(layers.LSTM(4, stateful=True)),
        lambda: keras.Sequential([layers.SimpleRNN(4, stateful=True)]),
    ],
)
def test_a_stateful_model_is_refused_and_keeps_its_state(make):
    model = keras.Sequential([keras.Input((3, 4), batch_size=8), make()])
    model(random_input(8, 3, 4))
    before = [variable.numpy() for variable in model.variables]
    with pytest.raises(PrunerError, match=r"is stateful.*initial_state"):
        pruner.export_litert(model, "m.tflite")
    np.testing.assert_equal([variable.numpy() for variable in model.variables], before)


class Accumulator(keras.Layer):
    def build(self, shape):
        self.total = self.add_weight(shape=(), initializer="zeros", trainable=False)

    def call(self, x):
        self.total.assign_add(1.0)
        return x + self.total


@pytest.mark.parametrize(
    "make", [Accumulator, lambda: layers.Lambda(lambda x: x + tf.random.normal(tf.shape(x)))]
)
def test_a_model_whose_outputs_change_from_call_to_call_is_refused(make):
    model = keras.Sequential([keras.Input((4,)), make()])
    before = model.get_weights()
    with pytest.raises(PrunerError, match="other outputs each time"):
        pruner.export_litert(model, "m.tflite")
    np.testing.assert_equal(model.get_weights(), before)


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["int8", "float8"])
def test_a_model_that_keras_has_quantized_is_refused(mode):
    model = sequential((8,), layers.Dense(8, name="head"))
    model.quantize(mode)
    with pytest.raises(PrunerError, match=f"'head' is already quantized to {mode}"):
        pruner.export_litert(model, "m.tflite")


@pytest.mark.slow
def test_a_quantized_embedding_exports():
    model = keras.Sequential([keras.Input((3,), dtype="int32"), layers.Embedding(4, 8)])
    model.quantize("int8")
    pruner.export_litert(model, "m.tflite")
    ids = np.int32([[3, 0, 2]])
    assert_close(run_file(ids)["output_0"], model(ids))


@pytest.mark.slow
@pytest.mark.parametrize("names", [("z", "a"), ("a b", "größe"), ("_x", "x:0")])
def test_inputs_keep_any_name_and_samples_go_by_it(names):
    inputs = [keras.Input((size,), name=name) for size, name in zip((4, 6), names, strict=True)]
    model = keras.Model(inputs, {"y z": layers.Dense(3)(layers.Concatenate()(inputs))})
    samples = {names[0]: random_input(5, 4), names[1]: random_input(5, 6)}
    pruner.export_litert(model, "m.tflite", samples=samples)
    assert_close(run_file(**samples)["y z"], model(list(samples.values()))["y z"])
    with pytest.raises(PrunerError, match=r"holds .*'p', 'q'.*, but the model's inputs are"):
        pruner.export_litert(
            model, "n.tflite", samples=dict(zip("pq", samples.values(), strict=True))
        )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shape", "make"),
    [
        ((4, 4, 4, 16), lambda: layers.Conv3D(16, 3, name="pruned")),
        ((2, 2, 2, 16), lambda: layers.Conv3DTranspose(16, 3, name="pruned")),
        ((2, 3, 64), lambda: layers.EinsumDense("abcd,bde->abce", (2, 3, 64), name="pruned")),
        ((8, 64), lambda: layers.Conv1D(64, 3, name="pruned")),
    ],
    ids=["Conv3D", "Conv3DTranspose", "batched product", "Conv1D"],
)
def test_other_pruned_kernels_are_named_and_make_the_file_smaller(shape, make):
    model = sequential(shape, make(), sparsity=0.9)
    with pytest.warns(PruningWarning, match="for pruned/kernel: .*serve Dense layers"):
        report = pruner.export_litert(model, "m.tflite")
    assert report.times_smaller > 2
    assert_file_matches(model)


def test_kernels_of_one_shape_keep_their_names_through_folding_and_quantizing():
    first = [layers.Dense(32, name="b"), layers.BatchNormalization(), layers.ReLU()]
    model = sequential((32,), *first, layers.Dense(32, name="a"))
    with warnings.catch_warnings(action="ignore"):
        report = pruner.export_litert(model, "m.tflite", int8=True)
    assert [weight.name for weight in report.weights] == ["b/kernel", "a/kernel"]


class ProductOfAGpu(layers.Dense):
    """Rounds its operands as TensorFloat-32 does. The converter sees a plain product."""

    def call(self, x):
        if tf.executing_eagerly() and tf.config.experimental.tensor_float_32_execution_enabled():
            x = tf.cast(tf.cast(x, "float16"), "float32")
        return super().call(x)


def test_the_reference_is_computed_without_tensor_float_32():
    model = sequential((2,), ProductOfAGpu(1, use_bias=False))
    model.set_weights([np.float32([[1], [-1]])])
    report = pruner.export_litert(model, "m.tflite", samples=1 + random_input(8, 2) / 100)
    assert report.error < 1e-4
    assert tf.config.experimental.tensor_float_32_execution_enabled()


@pytest.mark.slow
@pytest.mark.parametrize(
    "make",
    [
        lambda: layers.LSTM(4),
        lambda: layers.GRU(4),
        lambda: layers.Bidirectional(layers.LSTM(4)),
    ],
    ids=["LSTM", "GRU", "Bidirectional"],
)
def test_recurrent_layers_export_where_keras_sees_a_gpu(make, monkeypatch):
    model = sequential((3, 4), make())
    choice = getattr(model.layers[0], "use_cudnn", None)
    with monkeypatch.context() as patch:
        rnn = importlib.import_module("keras.src.backend.tensorflow.rnn")
        patch.setattr(rnn, "_is_gpu_available", lambda: True)
        pruner.export_litert(model, "m.tflite")
    assert getattr(model.layers[0], "use_cudnn", None) == choice
    assert_file_matches(model, batch=1)
