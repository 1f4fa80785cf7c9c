"""Whole models in `.h5` files, and the files that Keras 2 wrote."""

import json
import zipfile

import h5py
import keras
import numpy as np
import pytest
from keras import layers

from pruner import PrunerError, Recipe, compare, export_litert, prune_checkpoint
from pruner.models.keras.loading import load_safely
from tests.pruner.methods.samples import correlated, dense, mlp, sequential, weight_bytes

X = correlated(64, 16)
SAMPLES = {"data": "samples.npz"}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.savez("samples.npz", X)
    return tmp_path


def as_keras_2(path, edit):
    """Mark a file as Keras 2's, and call `edit` with its config and the open file."""
    with h5py.File(path, "r+") as file:
        config = json.loads(file.attrs["model_config"])
        edit(config["config"], file)
        file.attrs.update(model_config=json.dumps(config), keras_version="2.13.1")


@pytest.mark.slow
@pytest.mark.parametrize("amount", [{"shrink": 0.5}, {"sparsity": 0.5, "block": (2, 2)}])
def test_an_h5_model_gives_what_its_keras_file_gives(amount):
    model, recipe, results = mlp(), Recipe(calibration=SAMPLES, **amount), []
    for suffix in ".h5", ".keras":
        model.save(f"dense{suffix}")
        prune_checkpoint(f"dense{suffix}", f"pruned{suffix}", recipe)
        results.append(weight_bytes(keras.saving.load_model(f"pruned{suffix}")))
    assert results[0] == results[1] != weight_bytes(model)


@pytest.mark.slow
def test_an_h5_model_is_compared_and_exported(folder):
    model = mlp()
    model.save("dense.h5")
    assert compare("dense.h5", model, X).drop == pytest.approx(0, abs=1e-6)
    export_litert("dense.h5", "dense.tflite")
    assert (folder / "dense.tflite").read_bytes()[4:8] == b"TFL3"


@pytest.mark.slow
def test_a_keras_file_with_averaged_weights_shrinks():
    model = mlp()
    model.compile(keras.optimizers.Adam(use_ema=True), "mse")
    model.optimizer.build(model.trainable_variables)
    model.optimizer.apply([keras.ops.zeros_like(v) for v in model.trainable_variables])
    model.save("dense.keras")
    prune_checkpoint("dense.keras", "small.keras", Recipe(shrink=0.5, calibration=SAMPLES))
    assert keras.saving.load_model("small.keras").get_layer("a").units == 12


@pytest.mark.parametrize("output", ["small", "small.weights.h5"])
def test_an_output_that_keras_would_not_load_as_a_model_is_refused(output):
    mlp().save("dense.h5")
    with pytest.raises(PrunerError, match=r"must (not )?end in"):
        prune_checkpoint("dense.h5", output, Recipe(shrink=0.5))


def test_code_in_an_h5_file_is_not_run(folder):
    layer = layers.Lambda(lambda x: open("ran", "w").close() or x, (16,))  # noqa: PTH123
    sequential([16], layer, dense(8, "a")).save("dense.h5")
    (folder / "ran").unlink(missing_ok=True)
    with pytest.raises(PrunerError, match=r"safe mode.*Lambda"):
        prune_checkpoint("dense.h5", "small.h5", Recipe(shrink=0.5))
    assert not (folder / "ran").exists()


@pytest.mark.slow
def test_a_keras_2_sequence_model_shrinks_under_the_names_in_its_file():
    recurrent = layers.Bidirectional(
        layers.LSTM(3, return_sequences=True, name="lstm"), name="both"
    )
    steps = [layers.TimeDistributed(dense(n, f"d{n}"), name=f"steps{n}") for n in (6, 2)]
    model = sequential([4, 4], layers.Conv1D(8, 2, name="conv"), recurrent, *steps)
    model.save("dense.h5")
    np.savez("samples.npz", X.reshape(-1, 4, 4))

    def edit(config, file):
        both = config["layers"][2]["config"]
        both["layer"]["config"]["time_major"] = False
        del both["layer"]["module"]
        group = file["model_weights/steps2"]
        names = ["steps2/kernel:0", "steps2/bias:0"]
        for old, new in zip(group.attrs["weight_names"], names, strict=True):
            group.move(old, new)
        group.attrs["weight_names"] = names

    as_keras_2("dense.h5", edit)
    report = prune_checkpoint("dense.h5", "small.h5", Recipe(shrink=0.5, calibration=SAMPLES))

    small = keras.saving.load_model("small.h5")
    assert (small.get_layer("conv").filters, small.get_layer("steps6").layer.units) == (4, 3)
    assert report["steps2/kernel"].error is not None
    assert report["both/backward_lstm/lstm_cell/kernel"].error is not None


def test_a_nested_keras_2_model_in_hdf5_under_the_name_keras_loads(folder):
    image = keras.Input((4, 4, 2))
    body = keras.Model(image, layers.DepthwiseConv2D(2)(image), name="body")
    inputs = keras.Input((4, 4, 2), name="x")
    model = keras.Model(inputs, dense(2, "head")(body(inputs)))
    model.save("dense.h5")

    def edit(config, _):
        _, nested, head = config["layers"]
        nested["config"]["layers"][1]["config"]["groups"] = 1
        nested["inbound_nodes"], head["inbound_nodes"] = [[["x", 0, 0, {}]]], [[["body", 1, 0, {}]]]

    as_keras_2("dense.h5", edit)
    x = X.reshape(-1, 4, 4, 2)
    loaded = load_safely((folder / "dense.h5").rename("dense.keras"), "")
    np.testing.assert_array_equal(loaded(x), model(x))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"class_name": "TFOpLambda"}, r"Keras 2\.13\.1.*it has no TFOpLambda layer"),
        ({"class_name": "LSTM", "config": {"units": 2, "time_major": True}}, "Keras 2.*time_major"),
        ({"class_name": "Capsule"}, "uses Capsule, whose code is not in the file"),
    ],
)
def test_a_file_that_keras_3_cannot_load_is_refused_with_the_cause(change, message, folder):
    mlp().save("dense.h5")
    as_keras_2("dense.h5", lambda config, _: config["layers"][1].update(change))
    with pytest.raises(PrunerError, match=message) as caught:
        load_safely(folder / "dense.h5", "")
    assert "safe mode" not in str(caught.value)


def test_an_archive_of_keras_2_is_refused_with_the_cause(folder):
    mlp().save("new.keras")
    with zipfile.ZipFile("new.keras") as new, zipfile.ZipFile("old.keras", "w") as old:
        config = json.loads(new.read("config.json"))
        config["config"]["layers"][1]["config"]["batch_input_shape"] = [None, 16]
        old.writestr("config.json", json.dumps(config))
        old.writestr("metadata.json", json.dumps({"keras_version": "2.15.0"}))
        old.writestr("model.weights.h5", new.read("model.weights.h5"))
    with pytest.raises(PrunerError, match=r"Keras 2\.15\.0, and Keras 3 cannot.*batch_input_shape"):
        load_safely(folder / "old.keras", "")


@pytest.mark.parametrize(("op", "name"), [(lambda x: x[:, 0], "GetItem"), (lambda x: x + x, "Add")])
def test_an_op_in_an_h5_file_is_named_as_the_cause(op, name, tmp_path):
    x = keras.Input([4])
    keras.Model(x, op(layers.Dense(4)(x))).save(tmp_path / "ops.h5")
    with pytest.raises(PrunerError, match=rf"has the op {name} .* as \.keras"):
        load_safely(tmp_path / "ops.h5", "")
