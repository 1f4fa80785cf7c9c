"""Keras models and SavedModels give right .onnx files, or none."""

import logging
import subprocess
import sys
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import pruner
from pruner import PrunerError, PruningWarning
from pruner.cli import main
from pruner.inference.runtimes import ONNX
from pruner.models.keras.model import KerasModel
from tests.pruner.inference.onnx.files import FILE, assert_close, ops_that_run, run_file, session
from tests.pruner.inference.sparse_models import random_input, sparsify

pytestmark = pytest.mark.usefixtures("exporting")


def sequential(shape, *parts, **options):
    return sparsify(keras.Sequential([keras.Input(shape, **options), *parts]), (1, 1), 0)


def residual_network():
    keras.utils.set_random_seed(0)
    image = keras.Input((8, 8, 3), name="image")
    x = layers.ReLU()(layers.BatchNormalization()(layers.Conv2D(16, 3, padding="same")(image)))
    y = layers.Conv2D(16, 1)(layers.DepthwiseConv2D(3, padding="same", activation="relu")(x))
    x = layers.MaxPooling2D()(layers.ReLU()(layers.Add()([x, y])))
    return keras.Model(image, layers.Dense(10)(layers.Flatten()(layers.Conv2D(8, 3)(x))))


def command(capsys, *arguments, status=0):
    with pytest.raises(SystemExit) as stop:
        main(list(arguments))
    output = capsys.readouterr()
    assert stop.value.code == status, output.err
    return output


@pytest.mark.slow
def test_convolutions_run_in_static_int8_and_need_samples_for_it(capsys):
    model, x = residual_network(), random_input(20, 8, 8, 3) * 50
    model.save("m.keras")
    np.savez("x.npz", x)
    refused = command(capsys, "export", "m.keras", "m.onnx", "--int8", status=1)
    assert "--samples" in refused.err
    assert not FILE.exists()

    output = command(capsys, "export", "m.keras", "m.onnx", "--int8", "--samples", "x.npz")
    assert "100% of the weights in int8" in output.out
    ops = ops_that_run()
    assert (ops["QLinearConv"], ops["QLinearAdd"], ops["DynamicQuantizeMatMul"]) == (4, 1, 1)
    assert_close(run_file(image=x[:3])[0], model(x[:3]), 0.05)


@pytest.mark.slow
@pytest.mark.parametrize("int8", [False, True])
def test_an_encoder_with_exact_gelu_takes_any_batch_and_length(int8):
    keras.utils.set_random_seed(0)
    ids = keras.Input((None,), dtype="int32", name="token ids")
    x = layers.Embedding(20, 32)(ids)
    x = layers.LayerNormalization()(x + layers.MultiHeadAttention(2, 16)(x, x))
    x = layers.Dense(32, "gelu")(x)
    model = keras.Model(ids, {"scores": layers.Dense(8)(x), "pooled": keras.ops.mean(x, axis=1)})
    handlers = list(logging.getLogger().handlers)
    report = pruner.export_onnx(model, FILE, int8=int8)
    assert logging.getLogger().handlers == handlers
    assert (report.size, report.int8_share) == (FILE.stat().st_size, int8)
    assert [y.name for y in session().get_outputs()] == list(model.output)
    for shape in ((1, 3), (5, 11)):
        tokens = np.random.default_rng(0).integers(20, size=shape, dtype=np.int32)
        for name, found in zip(model.output, run_file(**{"token ids": tokens}), strict=True):
            assert_close(found, model(tokens)[name], 0.05 if int8 else 1e-4)


@pytest.mark.slow
def test_recurrent_layers_are_quantized_too():
    model = sequential((None, 8), layers.Bidirectional(layers.LSTM(8)))
    assert pruner.export_onnx(model, FILE, int8=True).int8_share == 1
    x = random_input(3, 5, 8)
    assert_close(run_file(x)[0], model(x), 0.05)


@pytest.mark.slow
def test_a_loop_can_read_a_quantized_embedding():
    model = sequential((6,), layers.Embedding(20, 8), layers.GRU(8), dtype="int32")
    pruner.export_onnx(model, FILE, int8=True)
    tokens = np.random.default_rng(0).integers(20, size=(3, 6), dtype=np.int32)
    assert_close(run_file(tokens)[0], model(tokens), 0.05)


def test_a_saved_model_keeps_its_names_and_its_fixed_batch():
    module = tf.Module()
    module.kernel = tf.Variable(random_input(4, 4))
    module.serve = tf.function(
        lambda b, a: {"a": a @ module.kernel - 2 * b, "z": b + 1},
        input_signature=[tf.TensorSpec((3, 4))] * 2,
        autograph=False,
    )
    tf.saved_model.save(module, "saved", signatures=module.serve)
    a, b = random_input(2, 3, 4)
    assert pruner.export_onnx("saved", FILE).outputs == ("a_output", "z")
    assert_close(run_file(a=a, b=b)[0], a @ module.kernel.numpy() - 2 * b)


def test_new_values_are_exported_and_the_model_keeps_its_own():
    model, x = sequential((4,), layers.Dense(3, use_bias=False, name="head")), random_input(2, 4)
    before, kernel = model.get_weights(), random_input(4, 3)
    changed = KerasModel(model).with_values({"head/kernel": kernel})
    file = ONNX.export(changed, FILE, None, None)
    assert ONNX.check(file, changed, None) == []
    assert_close(run_file(x)[0], x @ kernel)
    assert file.seconds(x) > 0
    np.testing.assert_equal(model.get_weights(), before)


def test_an_op_that_onnx_lacks_is_named_in_one_line(capfd):
    model = sequential((4,), layers.Lambda(tf.math.lgamma))
    with pytest.raises(PrunerError, match=r"^the model cannot be converted to ONNX: .* Lgamma$"):
        pruner.export_onnx(model, FILE)
    assert not capfd.readouterr().err
    assert not list(Path().iterdir())


class WrongWhenTraced(keras.Layer):
    """Its graph is right for a batch of one, and is off by 2% for any other."""

    def call(self, x):
        return x if tf.executing_eagerly() else x * tf.where(tf.shape(x)[0] > 1, 1.02, 1.0)


@pytest.mark.parametrize("int8", [False, True])
def test_a_graph_that_is_wrong_at_some_shapes_is_not_written(int8):
    with pytest.raises(PrunerError, match="differ from the original's"):
        pruner.export_onnx(sequential((8,), layers.Dense(8), WrongWhenTraced()), FILE, int8=int8)
    assert not list(Path().iterdir())


def test_a_model_that_int8_would_leave_in_float32_is_refused():
    model = sequential((4, 4, 8), layers.Conv2DTranspose(8, 3))
    with pytest.raises(PrunerError, match="only 0% of the weights can become int8"):
        pruner.export_onnx(model, FILE, int8=True, samples=random_input(4, 4, 4, 8))
    assert not FILE.exists()


def test_int8_that_costs_much_is_a_warning_and_then_an_error():
    model, x = sequential((8,), layers.Dense(8, use_bias=False)), random_input(8, 8)
    kernel = model.get_weights()[0]
    kernel[0] = 0
    model.set_weights([kernel])
    x[:, 0] = 300  # An outlier that the model ignores leaves few steps for the other inputs.
    with pytest.warns(PruningWarning, match="int8 changes the outputs by"):
        pruner.export_onnx(model, "notable.onnx", int8=True, samples=x)
    x[:, 0] = 1e5
    with pytest.raises(PrunerError, match="export it without int8"):
        pruner.export_onnx(model, FILE, int8=True, samples=x)
    assert not FILE.exists()


def test_the_flags_of_litert_are_refused(capsys):
    output = command(capsys, "export", "m.keras", "m.onnx", "--full-integer", status=1)
    assert "only for .tflite" in output.err


def test_a_missing_extra_is_named_without_tensorflow():
    script = (
        "import sys; sys.modules.update(tensorflow=None, onnxruntime=None); "
        "from pruner.cli import main; main()"
    )
    words = [sys.executable, "-c", script, "export", "m.keras", "m.onnx"]
    refused = subprocess.run(words, capture_output=True, text=True)
    assert refused.returncode == 1
    assert "pip install '.[onnx]'" in refused.stderr
