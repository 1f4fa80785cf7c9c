"""What is written is right where users run it, or that runtime refuses it."""

from contextlib import closing
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from ai_edge_litert.interpreter import Interpreter

import pruner
from pruner import PrunerError, PruningWarning
from pruner.inference.litert import runtime
from pruner.inference.litert.child import Child
from tests.pruner.inference.litert.files import (
    assert_close,
    assert_file_matches,
    run_file,
    run_integers,
)
from tests.pruner.inference.sparse_models import dense_model, random_input, sparsify

pytestmark = [
    pytest.mark.usefixtures("exporting"),
    pytest.mark.filterwarnings("ignore:.*tf.lite.Interpreter is deprecated"),
]


def pruned(shape, *layers):
    return sparsify(keras.Sequential([keras.Input(shape), *layers]), (16, 1), 0.93)


@pytest.mark.slow
@pytest.mark.parametrize(
    "make",
    [
        lambda: pruned((256,), keras.layers.Dense(256, "relu"), keras.layers.Dense(64)),
        lambda: pruned((3, 128), keras.layers.EinsumDense("abc,cd->abd", (3, 64))),
        lambda: pruned((3, 64), keras.layers.GRU(64)),
    ],
    ids=["Dense", "EinsumDense", "GRU"],
)
def test_int8_is_right_in_tensorflows_interpreter_and_names_the_faster_option(make):
    model = make()
    with pytest.warns(PruningWarning, match="LiteRT 2.4.1 or later.*--sparse-int8"):
        pruner.export_litert(model, "m.tflite", int8=True)
    assert_file_matches(model, 0.03, batch=1, runtime=tf.lite.Interpreter)


def test_an_older_runtime_refuses_sparse_int8():
    pruner.export_litert(dense_model(256, 64, (16, 1), 0.95), "m.tflite", sparse_int8=True)
    with pytest.raises(ValueError, match=r"FULLY_CONNECTED.*version"):
        tf.lite.Interpreter("m.tflite")


@pytest.mark.slow
def test_wrong_outputs_or_a_crash_in_tensorflows_interpreter_alone_stop_the_export(monkeypatch):
    layers = [keras.Input((8,), name="x"), keras.layers.Dense(4)]
    model = keras.Sequential(layers)
    model.export("other.tflite", format="litert", verbose=False)
    sparsify(model, (1, 1), 0)
    overrides = {
        "in tf.lite.Interpreter, .* differ": "Interpreter('other.tflite')",
        "tf.lite.Interpreter cannot run .* crashed": "os._exit(9)",
    }
    with closing(Child("os")) as child:
        monkeypatch.setattr(runtime, "_CHILD", child)
        for message, override in overrides.items():
            patch = f"RUNTIMES['tf.lite.Interpreter'] = lambda **_: {override}"
            child.call(
                exec, f"import os; from pruner.inference.litert.interpreter import *; {patch}", {}
            )
            with pytest.raises(PrunerError, match=message):
                pruner.export_litert(model, "m.tflite")
    assert not Path("m.tflite").exists()


def test_a_full_integer_file_has_no_floats_and_the_ranges_of_its_samples():
    layers = [keras.layers.Conv2D(8, 3), keras.layers.Flatten(), keras.layers.Dense(16)]
    model = sparsify(keras.Sequential([keras.Input((6, 6, 3), name="a b"), *layers]), (1, 1), 0)
    x = random_input(40, 6, 6, 3) * np.float32(np.linspace(50, 100, 40))[:, None, None, None]
    report = pruner.export_litert(model, "m.tflite", full_integer=True, samples=x)
    tensors = Interpreter("m.tflite").get_tensor_details()
    assert {tensor["dtype"] for tensor in tensors} == {np.int8, np.int32}
    assert all(-1 not in tensor["shape_signature"] for tensor in tensors)
    assert 1e-3 < report.error < 0.05
    assert_close(run_integers(x[-1:]), model(x[-1:]), 0.05)


def test_a_full_integer_export_says_that_zeros_gain_nothing():
    model, x = dense_model(256, 64, (16, 1), 0.95), random_input(32, 256)
    with pytest.warns(PruningWarning, match="gain neither size nor speed"):
        report = pruner.export_litert(model, "m.tflite", full_integer=True, samples=x)
    assert report.times_smaller == 1
    assert_close(run_integers(x[:1]), model(x[:1]), 0.05)


def test_token_ids_and_classes_stay_whole_numbers_in_a_full_integer_file():
    ids = keras.Input((4,), dtype="int32", name="ids")
    scores = keras.layers.Dense(8)(keras.layers.Flatten()(keras.layers.Embedding(300, 8)(ids)))
    model = sparsify(keras.Model(ids, [scores, keras.ops.argmax(ids, -1)]), (1, 1), 0)
    x = np.random.default_rng(0).integers(300, size=(32, 4), dtype=np.int32)
    pruner.export_litert(model, "m.tflite", full_integer=True, samples=x)
    assert run_file(x[:1])["output_1"] == x[0].argmax()


@pytest.mark.parametrize(
    ("options", "message"),
    [({}, "--samples"), ({"samples": np.ones((2, 8)), "sparse_int8": True}, "choose either")],
)
def test_a_full_integer_export_needs_samples_and_stores_every_weight(options, message):
    with pytest.raises(PrunerError, match=message):
        pruner.export_litert(dense_model(8, 8, (1, 1)), "m.tflite", full_integer=True, **options)
