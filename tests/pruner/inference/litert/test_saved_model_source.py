from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf

import pruner
from pruner import PrunerError
from tests.pruner.inference.litert.files import (
    assert_close,
    assert_file_matches,
    run_file,
    run_integers,
)
from tests.pruner.inference.sparse_models import dense_model, random_input

pytestmark = pytest.mark.usefixtures("exporting")


def save_function(function, *specs):
    module = tf.Module()
    module.serve = tf.function(function, input_signature=specs, autograph=False)
    tf.saved_model.save(module, "saved", signatures=module.serve)


@pytest.mark.slow
def test_a_pruned_saved_model_exports_sparse_or_with_integers_from_a_file_of_samples():
    model, x = dense_model(64, 32, (4, 1), 0.95, name="head"), random_input(40, 64)
    model.export("saved", verbose=False)
    (weight,) = pruner.export_litert("saved", "m.tflite").weights
    assert (weight.name.endswith("head/kernel"), weight.encoding) == (True, "sparse")
    assert_file_matches(model)

    np.savez("x.npz", x)
    with pytest.warns(pruner.PruningWarning, match="neither size nor speed"):
        pruner.export_litert(
            "saved/saved_model.pb", "m.tflite", full_integer=True, samples="x.npz", force=True
        )
    assert_close(run_integers(x[:1]), model(x[:1]), 0.05)


def test_several_inputs_with_a_fixed_batch_go_by_name():
    save_function(lambda b, a: {"y": a - 2 * b}, *[tf.TensorSpec((3, 4))] * 2)
    a, b = random_input(2, 7, 4)
    pruner.export_litert("saved", "m.tflite", samples={"a": a, "b": b})
    assert_close(run_file(a=a[:3], b=b[:3])["y"], (a - 2 * b)[:3])


@pytest.mark.slow
def test_a_recurrent_model_needs_a_batch_of_1():
    model = keras.Sequential([keras.Input((3, 4)), keras.layers.SimpleRNN(4)])
    model.export("saved", verbose=False)
    with pytest.raises(PrunerError, match="input_signature for a batch of 1"):
        pruner.export_litert("saved", "m.tflite")
    model.export("saved", verbose=False, input_signature=[tf.TensorSpec((1, 3, 4))])
    pruner.export_litert("saved", "m.tflite")
    assert_file_matches(model, batch=1)


def test_an_input_without_a_batch_is_refused():
    save_function(lambda x: {"y": x + 1}, tf.TensorSpec(None))
    with pytest.raises(PrunerError, match="batch first"):
        pruner.export_litert("saved", "m.tflite")


def test_a_graph_that_writes_a_file_is_never_run():
    def writing(x):
        tf.io.write_file("written.txt", "text")
        return {"y": x + 1}

    save_function(writing, tf.TensorSpec((None, 2)))
    with pytest.raises(PrunerError, match="WriteFile"):
        pruner.export_litert("saved", "m.tflite")
    assert not Path("written.txt").exists()
