import json
import zipfile

import h5py
import keras
import numpy as np
import pytest

from pruner import Recipe, prune_checkpoint, prune_model
from pruner.errors import PrunerError
from pruner.formats import open_checkpoint
from tests.pruner.full_disk import disk_full_after
from tests.pruner.keras_models import (
    RECIPE,
    assert_same_model,
    assert_same_values,
    live_roles,
    network,
    stack,
    stored_roles,
    subclassed,
    trained_with_averages,
)

SUFFIXES = [".keras", ".weights.h5", ".weights.json", ".h5"]
SMALL_SHARDS = 520 / 2**30  # Two kernels fit, but not always with their biases.


def save(model, path):
    if path.name.endswith(".weights.json"):
        model.save_weights(path, max_shard_size=SMALL_SHARDS)
    elif path.name.endswith(".weights.h5"):
        model.save_weights(path)
    else:
        model.save(path, zipped=bool(path.suffix))
    return path


def load(path, build):
    if ".weights" not in path.name:
        return keras.saving.load_model(path, compile=path.suffix != ".h5")
    model = build()
    model.load_weights(path)
    return model


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def members(path):
    with zipfile.ZipFile(path) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def write_zip(path, named, compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(path, "w", compression) as archive:
        for name, data in named.items():
            archive.writestr(name, data)


@pytest.mark.slow
@pytest.mark.parametrize("suffix", [*SUFFIXES, ""])
def test_keras_loads_the_model_that_was_pruned_in_memory(suffix, tmp_path):
    model = network()
    source = save(model, tmp_path / f"dense{suffix}")
    before = contents(tmp_path)
    assert stored_roles(source) == live_roles(model)
    prune_checkpoint(source, tmp_path / f"pruned{suffix}", RECIPE)
    prune_model(model, RECIPE)
    assert_same_model(load(tmp_path / f"pruned{suffix}", network), model)
    assert contents(tmp_path).items() > before.items()


def test_a_subclassed_model_needs_no_code(tmp_path):
    model = subclassed()
    prune_checkpoint(save(model, tmp_path / "a.weights.h5"), tmp_path / "b.weights.h5", RECIPE)
    prune_model(model, RECIPE)
    assert_same_model(load(tmp_path / "b.weights.h5", subclassed), model)


@pytest.mark.slow
@pytest.mark.parametrize("suffix", [".keras", ".weights.json"])
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float64"])
def test_every_float_type(dtype, suffix, tmp_path):
    model = stack(dtype)
    prune_checkpoint(save(model, tmp_path / f"a{suffix}"), tmp_path / f"b{suffix}", RECIPE)
    prune_model(model, RECIPE)
    assert_same_values(load(tmp_path / f"b{suffix}", lambda: stack(dtype)).weights, model.weights)


def test_only_the_removed_weights_change(tmp_path):
    source = save(stack(), tmp_path / "a.keras")
    recipe = Recipe(rules=[{"match": "second/*", "sparsity": 0.5}])
    prune_checkpoint(source, tmp_path / "b.keras", recipe)
    old, new = members(source), members(tmp_path / "b.keras")
    with open_checkpoint(source) as dense, open_checkpoint(tmp_path / "b.keras") as pruned:
        kernels = [checkpoint.read("second/kernel") for checkpoint in (dense, pruned)]
    assert np.count_nonzero(kernels[1]) == 32
    old["model.weights.h5"] = old["model.weights.h5"].replace(*(k.tobytes() for k in kernels))
    assert list(new.items()) == list(old.items())


@pytest.mark.slow
@pytest.mark.parametrize("suffix", [".keras", ".weights.h5", ".weights.json"])
def test_averages_take_their_weights_masks_and_other_slots_stay(suffix, tmp_path):
    def build():
        model = stack()
        model.layers[0].trainable = False
        return trained_with_averages(model)

    model = build()
    prune_checkpoint(save(model, tmp_path / f"a{suffix}"), tmp_path / f"b{suffix}", RECIPE)
    prune_model(model, RECIPE)
    loaded = load(tmp_path / f"b{suffix}", build)
    assert_same_values(loaded.optimizer.variables, model.optimizer.variables)
    loaded.optimizer.finalize_variable_values(loaded.trainable_weights)
    assert np.count_nonzero(loaded.layers[2].kernel) == 32


def followers(path):
    with open_checkpoint(path) as checkpoint:
        return {info.name: info.follows for info in checkpoint.tensors if info.follows}


def test_averages_in_a_legacy_file(tmp_path):
    assert followers(save(trained_with_averages(stack()), tmp_path / "a.h5")) == {
        f"optimizer_weights/adam/top_{name}_kernel_average": f"{name}/kernel"
        for name in ("first", "second", "third")
    }


def test_a_loss_scale_optimizer_stores_each_average_twice(tmp_path):
    optimizer = keras.optimizers.LossScaleOptimizer(keras.optimizers.Adam(use_ema=True))
    found = followers(save(trained_with_averages(stack(), optimizer), tmp_path / "a.keras"))
    assert sorted(found.values()) == sorted(2 * ["first/kernel", "second/kernel", "third/kernel"])


def test_momenta_are_not_taken_for_averages(tmp_path):
    model = trained_with_averages(network(), keras.optimizers.Adam())
    path = save(model, tmp_path / "a.weights.h5")
    assert followers(path) == {}
    roles = stored_roles(path)
    assert {roles[name][0] for name in roles.keys() - live_roles(model)} == {"optimizer"}


def test_the_config_names_layers_where_the_weights_do_not(tmp_path):
    """Keras 3.3 and tf_keras store no `name` attribute."""
    model = network()
    folder = save(model, tmp_path / "model")
    with h5py.File(folder / "model.weights.h5", "r+") as file:
        file.visititems(lambda _, item: item.attrs.clear())
    assert stored_roles(folder) == live_roles(model)
    assert "sequential/dense_1/kernel" in stored_roles(folder / "model.weights.h5")


def test_legacy_names_lose_their_output_index(tmp_path):
    with h5py.File(tmp_path / "a.keras", "w") as file:
        file.attrs["layer_names0"] = [b"head"]
        file["head/inner/kernel:0"] = np.ones((4, 4), "float32")
        file["head"].attrs["weight_names"] = [b"inner/kernel:0"]
    assert stored_roles(tmp_path / "a.keras") == {"head/inner/kernel": ("kernel", "io")}


def test_an_archive_that_was_zipped_again(tmp_path):
    model = stack()
    source = save(model, tmp_path / "a.keras")
    write_zip(source, members(source) | {"assets/words.txt": b"a b"}, zipfile.ZIP_DEFLATED)
    prune_checkpoint(source, tmp_path / "b.keras", RECIPE)
    prune_model(model, RECIPE)
    assert_same_model(keras.saving.load_model(tmp_path / "b.keras"), model)
    assert members(tmp_path / "b.keras")["assets/words.txt"] == b"a b"


def assert_refused(source, output, message):
    before = sorted(source.parent.iterdir())
    with pytest.raises(PrunerError, match=message):
        prune_checkpoint(source, source.with_name(output), RECIPE)
    assert sorted(source.parent.iterdir()) == before


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_a_truncated_file_is_refused(suffix, tmp_path):
    source = save(stack(), tmp_path / f"a{suffix}")
    for path in tmp_path.iterdir():
        whole = path.read_bytes()
        for length in (0, len(whole) // 2, len(whole) - 1):
            path.write_bytes(whole[:length])
            assert_refused(source, f"b{suffix}", "truncated|not valid JSON")
        path.write_bytes(whole)


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_a_full_disk_leaves_nothing(suffix, tmp_path):
    source = save(stack(), tmp_path / f"a{suffix}")
    with disk_full_after(4000):
        assert_refused(source, f"b{suffix}", "was not written")


def test_a_flipped_bit_does_not_get_a_new_checksum(tmp_path):
    model = stack()
    source = save(model, tmp_path / "a.keras")
    data = bytearray(source.read_bytes())
    data[data.index(model.layers[0].kernel.numpy().tobytes())] ^= 1
    source.write_bytes(data)
    assert_refused(source, "b.keras", "CRC")


def test_a_zip_bomb_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr("pruner.formats.keras.whole_model.ALWAYS_ALLOWED_BYTES", 1 << 20)
    source = save(stack(), tmp_path / "a.keras")
    write_zip(source, members(source) | {"assets/zeros": bytes(4 << 20)}, zipfile.ZIP_DEFLATED)
    assert_refused(source, "b.keras", "would unpack to")


def test_an_archive_without_weights_is_refused(tmp_path):
    write_zip(tmp_path / "a.keras", {"config.json": "{}"})
    assert_refused(tmp_path / "a.keras", "b.keras", "holds no model.weights.h5")


@pytest.mark.parametrize(
    ("shard", "message"),
    [
        ("../a_00000.weights.h5", "outside its folder"),
        (["/a_00000.weights.h5"], "outside its folder"),
        ("a_00099.weights.h5", "cannot be read"),
        ("a_00000.weights.h5", "lacks it"),
        (7, "no `weight_map`"),
    ],
)
def test_a_lying_index_is_refused(shard, message, tmp_path):
    source = save(stack(), tmp_path / "a.weights.json")
    index = json.loads(source.read_text())
    index["weight_map"]["/layers/dense_2/vars"] = shard
    source.write_text(json.dumps(index))
    assert_refused(source, "b.weights.json", message)


def test_one_shard_is_not_a_model(tmp_path):
    save(stack(), tmp_path / "a.weights.json")
    assert_refused(tmp_path / "a_00000.weights.h5", "b.weights.h5", "give .*a.weights.json")


@pytest.mark.parametrize(
    ("source", "output"),
    [
        ("a.weights.h5", "b.h5"),
        ("a.h5", "b.weights.h5"),
        ("a.keras", "b"),
        ("a.weights.json", "b.json"),
    ],
)
def test_an_output_that_keras_could_not_load_is_refused(source, output, tmp_path):
    assert_refused(save(stack(), tmp_path / source), output, "end in")
