"""LiteRT behind the interface that recipes and comparisons use."""

from pathlib import Path

import keras
import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter

import pruner
from pruner import PrunerError
from pruner.data import load_samples
from pruner.inference.runtimes import LITERT
from pruner.models.keras.model import KerasModel
from pruner.models.saved_model.model import SavedModel
from tests.pruner.inference.litert.files import assert_close, run_file
from tests.pruner.inference.sparse_models import dense_model, random_input

pytestmark = pytest.mark.usefixtures("exporting")

FILE = Path("m.tflite")


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["Keras", "SavedModel"])
def test_new_block_sparse_values_give_a_sparse_file_and_leave_the_model_as_it_was(kind):
    network, x = dense_model(256, 64, (1, 1), 0, name="head"), random_input(5, 256)
    pruned = dense_model(256, 64, (4, 1), 0.95)
    pruned.layers[0].bias.assign(network.layers[0].bias)
    network.export("saved", verbose=False)
    model = KerasModel(network) if kind == "Keras" else SavedModel(Path("saved"))
    samples = load_samples(x, model, purpose="calibration")
    (batch,) = samples.inputs
    before = model.run(batch)
    name = next(n for n in kernel_names(model) if n.endswith("kernel"))
    changed = model.with_values({name: pruned.layers[0].kernel.numpy()})

    file = LITERT.export(changed, FILE, None, samples)
    assert LITERT.check(file, changed, samples) == []
    assert file.size == FILE.stat().st_size < 256 * 64 * 4 / 6
    assert_close(run_file(x)["output_0"], pruned(x))
    assert_close(file.run(batch)[0], pruned(x))
    assert file.seconds(batch) > 0
    np.testing.assert_equal(model.run(batch), before)


def kernel_names(model):
    return model.weights if isinstance(model, KerasModel) else model._signature.variables


@pytest.mark.parametrize("full_integer", [False, True])
def test_a_model_that_depends_on_its_batch_size_is_exported_with_it(full_integer):
    inputs, x = keras.Input((6,), batch_size=4), random_input(8, 6)
    model = keras.Model(inputs, keras.layers.Dense(5)(keras.ops.reshape(inputs, (4, 2, 3))))
    report = pruner.export_litert(model, FILE, full_integer=full_integer, samples=x)
    assert "at batch 1" not in str(report)
    assert Interpreter(str(FILE)).get_input_details()[0]["shape_signature"].tolist() == [4, 6]
    expected = np.concatenate([model(x[:4]), model(x[4:])])[:7]
    assert_close(LITERT.open(FILE, KerasModel(model)).run(x[:7])[0], expected, 0.03)


@pytest.mark.slow
def test_outputs_keep_the_order_of_the_model():
    x = keras.Input((4,))
    model = keras.Model(x, [keras.layers.Dense(width)(x) for width in range(1, 13)])
    pruner.export_litert(model, FILE)
    assert [y["shape"][1] for y in Interpreter(str(FILE)).get_output_details()] == [*range(1, 13)]


def test_a_damaged_file_and_one_of_another_model_are_refused():
    like = KerasModel(dense_model(8, 4, (1, 1), 0))
    FILE.write_text("not a model")
    with pytest.raises(PrunerError, match=r"LiteRT cannot load m\.tflite"):
        LITERT.open(FILE, like)
    pruner.export_litert(dense_model(6, 4, (1, 1), 0), FILE, force=True)
    with pytest.raises(PrunerError, match=r"has the shape \(None, 6\)"):
        LITERT.open(FILE, like).run(random_input(2, 8))
