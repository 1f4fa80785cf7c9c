import zipfile

import keras
import numpy as np
import pytest

from pruner import PrunerError, Recipe, prune_checkpoint, prune_model
from pruner.cli import main
from tests.pruner.methods.samples import correlated, dense, mlp, sequential, weight_bytes

X = correlated(100, 16)
RECIPE = Recipe(sparsity=0.5, block=(2, 2), calibration={"data": "samples.npz"})


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.savez("samples.npz", X)
    return tmp_path


@pytest.mark.slow
def test_the_command_writes_what_python_gives_and_keeps_the_rest(folder, monkeypatch, capsys):
    model = mlp()
    model.compile(keras.optimizers.Adam(use_ema=True), "mse")
    model.optimizer.build(model.trainable_variables)
    model.optimizer.apply([keras.ops.zeros_like(v) for v in model.trainable_variables])
    model.save("model.keras")
    (folder / "recipe.yaml").write_text(
        "input: model.keras\nsparsity: 0.5\nblock: 2x2\ncalibration: {data: samples.npz}\n"
    )
    prune_model(model, RECIPE)
    (folder / "elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")

    with pytest.raises(SystemExit) as stop:
        main(["prune", "../recipe.yaml", "--output", "pruned.keras"])

    assert stop.value.code == 0
    assert "Error" in capsys.readouterr().out
    pruned = keras.saving.load_model("pruned.keras")
    assert weight_bytes(pruned) == weight_bytes(model)
    with zipfile.ZipFile("pruned.keras") as after, zipfile.ZipFile("../model.keras") as before:
        assert after.read("config.json") == before.read("config.json")
    for copy in (pruned, model):
        refitted = weight_bytes(copy)[::2]
        copy.optimizer.finalize_variable_values(copy.trainable_variables)
        assert weight_bytes(copy)[::2] == refitted, "the averages of the kernels follow"


@pytest.mark.slow
@pytest.mark.parametrize("as_dict", [False, True])
def test_arrays_reach_the_inputs_that_they_are_named_after(as_dict):
    left, right = keras.Input([16], name="z"), keras.Input([4], name="a")
    output = dense(8, "out")(keras.layers.concatenate([left, right]))
    keras.Model({"z": left, "a": right} if as_dict else [left, right], output).save("model.keras")
    np.savez("samples.npz", a=X[:, :4], z=X, labels=X[:, 0])
    assert prune_checkpoint("model.keras", "pruned.keras", RECIPE)["out/kernel"].error < 0.5

    np.savez("samples.npz", X, X[:, :4])
    with pytest.raises(PrunerError, match=r"holds \['arr_0', 'arr_1'\].*inputs are"):
        prune_checkpoint("model.keras", "again.keras", RECIPE)


def test_progress_rises_to_the_total():
    mlp().save("model.keras")
    calls = []
    np.savez("samples.npz", correlated(128, 16))  # Four batches, once an eighth is held out.
    prune_checkpoint("model.keras", "pruned.keras", RECIPE, progress=lambda *now: calls.append(now))
    assert calls == sorted(calls)
    assert len(set(calls)) > 8
    assert calls[-1] == (16 * 24 + 24 * 8,) * 2


def test_a_model_that_holds_code_is_not_loaded(folder):
    sequential([16], keras.layers.Lambda(lambda x: x + 1), dense(8, "a")).save("model.keras")
    with pytest.raises(PrunerError, match=r"(?s)safe mode.*Lambda.*prune_model"):
        prune_checkpoint("model.keras", "pruned.keras", RECIPE)
    assert not (folder / "pruned.keras").exists()


def test_weights_without_a_model_point_to_python():
    mlp().save_weights("model.weights.h5")
    with pytest.raises(PrunerError, match=r"\.keras input.*prune_model\(model, recipe, calib"):
        prune_checkpoint("model.weights.h5", "pruned.weights.h5", RECIPE)


def test_a_method_needs_data():
    model, recipe = mlp(), Recipe(sparsity=0.5, method="wanda")
    model.save("model.keras")
    with pytest.raises(PrunerError, match="wanda needs sample input; add `calibration"):
        prune_checkpoint("model.keras", "pruned.keras", recipe)
    with pytest.raises(PrunerError, match="wanda needs sample input; pass calibration="):
        prune_model(model, recipe)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda path: path.unlink(), "cannot be read"),
        (lambda path: path.write_text("1,2,3"), r"no \.npz file"),
        (lambda path: path.write_bytes(path.read_bytes()[:-40]), r"no \.npz file"),
        (lambda path: np.savez(path, np.array([{}], object)), r"no \.npz file"),
        (lambda path: np.savez(path, x=X, y=X), "no labels"),
    ],
)
def test_a_bad_samples_file_is_named(folder, spoil, message):
    spoil(folder / "samples.npz")
    with pytest.raises(PrunerError, match=f"samples.npz.*{message}"):
        prune_model(mlp(), RECIPE)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["unzipped", "unzipped/", "model.v2"])
def test_an_unzipped_model_is_calibrated_as_it_is_in_memory(name):
    model = mlp()
    keras.saving.save_model(model, name, zipped=False)
    prune_checkpoint(name, "pruned", RECIPE)
    prune_model(model, RECIPE)
    assert weight_bytes(keras.saving.load_model("pruned")) == weight_bytes(model)


@pytest.mark.slow
def test_a_file_that_was_unpacked_by_hand_is_calibrated():
    model = mlp()
    model.save("model.keras")
    with zipfile.ZipFile("model.keras") as archive:
        archive.extractall("unpacked")
    prune_checkpoint("unpacked", "pruned", RECIPE)
    prune_model(model, RECIPE)
    assert weight_bytes(keras.saving.load_model("pruned")) == weight_bytes(model)


@pytest.mark.parametrize(
    ("earlier", "later"),
    [
        ({"sparsity": 0.75, "block": (2, 2)}, {"sparsity": 0.5, "block": (2, 2)}),
        ({"sparsity": 0.75}, {"pattern": "2:4"}),
        ({"sparsity": 0.5}, {"sparsity": 0.5, "block": (4, 4), "method": "wanda"}),
    ],
)
def test_a_file_with_zeros_of_its_own_is_told_what_was_removed(earlier, later):
    model = mlp()
    prune_model(model, Recipe(**earlier))
    model.save("model.keras")
    data = {"calibration": {"data": "samples.npz"}} if "method" in later else {}

    text = str(prune_checkpoint("model.keras", "pruned.keras", Recipe(**later, **data)))

    kernels = keras.saving.load_model("pruned.keras").get_weights()[::2]
    assert sum(np.sum(kernel == 0) for kernel in kernels) > 288
    assert "288 of 576 selected weights are removed" in text
    assert "zero" not in text.lower()
