"""Inputs and outputs as users name them, in every format."""

import errno
import fcntl
import io
import os
import shutil
import sys
from contextlib import suppress
from pathlib import Path
from zipfile import ZipFile

import keras
import numpy as np
import pytest
import tensorflow as tf
from filelock import FileLock
from safetensors.numpy import load_file, save_file

from pruner import (
    PrunerError,
    PruningWarning,
    Recipe,
    export_litert,
    pack,
    prune_checkpoint,
    unpack,
)
from pruner.cli import main
from pruner.formats import open_checkpoint
from tests.mask_oracle import expected_mask
from tests.pruner.formats.safetensors.samples import INDEX, files_in, sample_tensors, save_shards

RECIPE = Recipe(sparsity=0.5)
KERNEL = np.random.default_rng(0).standard_normal((8, 6), np.float32)
FOLDERS = ["shards", "unzipped", "saved", "tf"]
FILES = ["a.safetensors", "a.npz", "a.keras", "a.weights.h5"]


def save_tf1(prefix, **options):
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        session.run(tf.compat.v1.Variable(KERNEL, name="dense/kernel").initializer)
        tf.compat.v1.train.Saver(**options).save(session, prefix)


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    folder = tmp_path_factory.mktemp("originals")
    save_file(sample_tensors(), folder / "a.safetensors")
    save_shards(folder / "shards", sample_tensors())
    np.savez(folder / "a.npz", kernel=KERNEL)
    model = keras.Sequential([keras.Input((8,)), keras.layers.Dense(6), keras.layers.Dense(4)])
    model.save(folder / "a.keras")
    model.save(folder / "unzipped", zipped=False)
    model.save_weights(folder / "a.weights.h5")
    module = tf.Module()
    module.kernel = tf.Variable(KERNEL, name="kernel")
    tf.saved_model.save(module, folder / "saved")
    save_tf1(f"{folder}/tf/ckpt")
    return folder


@pytest.fixture(autouse=True)
def _among_copies(originals, tmp_path, monkeypatch):
    shutil.copytree(originals, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)


def prune(source, output, **options):
    return prune_checkpoint(source, output, RECIPE, **options)


def refused_before_the_work(source, output, message, **options):
    def progress(done, _):
        assert not done

    before = files_in(Path())
    with pytest.raises(PrunerError, match=message):
        prune(source, output, progress=progress, **options)
    assert files_in(Path()) == before


@pytest.mark.parametrize("source", ["shards", f"shards/{INDEX}", "./shards/../shards/"])
def test_a_relative_folder_can_be_packed(source):
    pack(source, "packed.safetensors")
    unpack("packed.safetensors", "again")
    assert files_in(Path("again")) == files_in(Path("shards"))


def test_a_tilde_that_names_no_user_is_part_of_the_name():
    with pytest.raises(PrunerError, match="~nobody-here/x does not exist"):
        prune("~nobody-here/x", "out")
    Path("recipe.yaml").write_text("{sparsity: 0.5, input: ~nobody-here/x}")
    assert Recipe.from_yaml("recipe.yaml").input == "~nobody-here/x"
    with pytest.raises(PrunerError, match="~nobody-here"):
        export_litert("~nobody-here/a.keras", "out.tflite")
    prune("a.npz", "~pruned.npz")
    pack("~pruned.npz", "~packed.safetensors")
    unpack("~packed.safetensors", "~again.npz")
    with pytest.raises(SystemExit, match="0"):
        main(["inspect", "~again.npz", "--report", "~report.html"])
    assert "kernel" in Path("~report.html").read_text()


@pytest.mark.parametrize(
    ("source", "replaced"),
    [
        ("a.safetensors", "a.safetensors"),
        ("shards", "shards/part-1.safetensors"),
        ("a.weights.h5", "a.weights.h5"),
        ("tf", "tf/ckpt.data-00000-of-00001"),
    ],
)
def test_an_input_that_is_replaced_during_the_run_gives_no_output(source, replaced):
    def replace_once(done, _):
        if done and Path("newer").exists():
            with suppress(FileNotFoundError):  # Another thread came first.
                Path("newer").replace(replaced)

    shutil.copy2(replaced, "newer")
    with pytest.raises(PrunerError, match="changed while it was being read"):
        prune(source, f"out-{source}", progress=replace_once)
    assert not [*Path().glob("out-*"), *Path().glob(".pruner*")]


@pytest.mark.parametrize("source", FILES)
def test_the_name_of_a_folder_is_refused_for_a_file(source):
    refused_before_the_work(source, "new/", "is a folder, but the output is a file")
    refused_before_the_work(source, "shards", "is a folder, but the output is a file", force=True)


@pytest.mark.parametrize("source", [*FOLDERS, f"shards/{INDEX}", "tf/ckpt"])
def test_a_slash_asks_for_a_folder_which_force_can_replace_later(source):
    prune(source, "new/")
    prune(source, "new/", force=True)
    assert files_in(Path("new")).keys() == files_in(Path(Path(source).parts[0])).keys()


@pytest.mark.parametrize("source", FOLDERS)
def test_force_refuses_a_folder_of_other_files_before_the_work(source):
    prune(source, "out")
    Path("out/thesis.tex").write_text("years")
    refused_before_the_work(source, "out", r"would delete .*thesis\.tex", force=True)


def test_an_output_inside_a_file_is_refused_before_the_work():
    refused_before_the_work("a.npz", "a.keras/out.npz", "is not a folder")


@pytest.mark.parametrize("output", ["out", f"out/{INDEX}"])
def test_force_removes_the_shards_of_the_index_that_it_replaces(output):
    prune(f"shards/{INDEX}", "shards/other.safetensors.index.json")
    Path("out").mkdir()
    for path in Path("shards").glob("other*"):
        path.rename(Path("out", INDEX if path.suffix == ".json" else path.name))
    prune(f"shards/{INDEX}", output, force=True)
    assert files_in(Path("out")).keys() == files_in(Path("shards")).keys()


@pytest.mark.parametrize("source", ["shards", "twin"])
def test_force_keeps_shards_that_the_input_or_another_index_lists(source):
    shutil.copytree("shards", "twin")
    before = files_in(Path("shards"))
    output = shutil.copy(f"shards/{INDEX}", "shards/new.safetensors.index.json")
    prune(f"{source}/{INDEX}", output, force=True)
    assert before.items() < files_in(Path("shards")).items()


def test_force_removes_the_old_shards_of_a_prefix():
    prune("tf/ckpt", "out/ckpt")
    Path("out/ckpt.data-00001-of-00002").touch()
    prune("tf/ckpt", "out/ckpt", force=True)
    assert files_in(Path("out")).keys() == files_in(Path("tf")).keys()


@pytest.mark.parametrize("source", ["slash/", "slash", "slash/.index"])
def test_a_prefix_may_end_in_a_slash(source):
    Path("slash").mkdir()
    save_tf1("slash/")
    prune(source, "out/")
    for prefix in ("out/", tf.train.latest_checkpoint("out")):
        reader = tf.compat.v1.train.NewCheckpointReader(prefix)
        assert np.mean(reader.get_tensor("dense/kernel") == 0) == 0.5


@pytest.mark.parametrize("source", ["v1", "v1/model.ckpt", "v1/model.ckpt.meta"])
@pytest.mark.parametrize("sharded", [False, True])
def test_a_v1_checkpoint_is_named_as_such(source, sharded):
    Path("v1").mkdir()
    save_tf1("v1/model.ckpt", write_version=tf.compat.v1.train.SaverDef.V1, sharded=sharded)
    with pytest.raises(PrunerError, match=r"V1 format.*Saver"):
        prune(source, "out")


@pytest.mark.parametrize(
    ("source", "extra"),
    [("unzipped", "task.weights.h5"), ("tf", "tf_model.h5"), ("saved", "assets/head.keras")],
)
def test_other_weights_that_are_copied_dense_are_named(source, extra):
    shutil.copy("a.weights.h5", Path(source, extra))
    with pytest.warns(PruningWarning, match=f"copied without pruning.*{extra}"):
        prune(source, "out")
    assert Path("out", extra).read_bytes() == Path("a.weights.h5").read_bytes()


@pytest.mark.parametrize("source", ["unzipped", "saved"])
def test_a_link_to_its_own_folder_is_not_followed(source):
    expected = files_in(Path(source)).keys()
    Path(source, "latest").symlink_to(".")
    prune(source, "out")
    assert files_in(Path("out")).keys() == expected


def test_a_damaged_bit_in_an_archives_weights_is_refused_on_opening():
    whole = Path("a.keras").read_bytes()
    weights = ZipFile("a.keras").read("model.weights.h5")
    for at in np.random.default_rng(0).integers(len(weights), size=50):
        damaged = bytearray(whole)
        damaged[whole.index(weights) + at] ^= 1 << at % 8
        Path("a.keras").write_bytes(damaged)
        with pytest.raises(PrunerError, match="damaged"), open_checkpoint("a.keras"):
            pass


@pytest.mark.parametrize("layout", ["oi" + "s" * 7, "sio" * 3, "io" * 6])
def test_a_weight_may_have_any_number_of_axes(layout):
    weight = np.random.default_rng(0).standard_normal([2] * len(layout), np.float32)
    save_file({"fc.weight": weight}, "a.safetensors")
    options = {"sparsity": 0.5, "block": (2, 1), "layout": layout}
    prune_checkpoint("a.safetensors", "out.safetensors", Recipe(**options))
    pruned = load_file("out.safetensors")["fc.weight"]
    np.testing.assert_array_equal(pruned, weight * expected_mask(weight, **options))


@pytest.fixture
def _like_windows(monkeypatch):
    """No folder can be opened, nothing read-only synced, and no lock deleted while it is held."""
    real_open, real_fsync, real_unlink = os.open, os.fsync, os.unlink

    def open_file(path, *arguments, **options):
        if not options and Path(path).is_dir() and arguments[0] == os.O_RDONLY:
            raise PermissionError(errno.EACCES, "Permission denied")
        return real_open(path, *arguments, **options)

    def fsync(descriptor):
        if fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY:
            raise OSError(errno.EBADF, "Bad file descriptor")
        real_fsync(descriptor)

    def unlink(path, **options):
        if str(path).endswith("/lock"):
            with FileLock(path, timeout=0):  # Its `Timeout` is an `OSError`.
                pass
        real_unlink(path, **options)

    for name, call in {"open": open_file, "fsync": fsync, "unlink": unlink}.items():
        monkeypatch.setattr(os, name, call)
    monkeypatch.setattr(shutil, "_use_fd_functions", False)
    unsafe = getattr(shutil, "_rmtree_unsafe", None)
    monkeypatch.setattr(shutil, "_rmtree_impl", unsafe, raising=False)


@pytest.mark.usefixtures("_like_windows")
@pytest.mark.parametrize("source", ["a.safetensors", "shards", "saved"])
def test_outputs_need_no_call_that_windows_lacks(source):
    Path(".pruner-partial-killed/new").mkdir(parents=True)
    prune("a.npz", "out.npz")
    assert prune(source, f"out-{source}") == prune(source, f"out-{source}", force=True)
    assert not list(Path().glob(".pruner*"))


def test_a_name_that_the_terminal_cannot_show_is_escaped(monkeypatch):
    np.savez("a.npz", **{"層/kernel": KERNEL})
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(printed := io.BytesIO(), "cp1252"))
    with pytest.raises(SystemExit, match="0"):
        main(["inspect", "a.npz"])
    assert rb"\u5c64/kernel" in printed.getvalue()


@pytest.mark.parametrize("source", ["shards", "unzipped", "saved"])
def test_any_folder_loses_its_dense_exports_and_gets_a_note_in_its_card(source):
    exports = ["model.ONNX", "m.ort", "m.tflite", "m.mlpackage/weights", "old.ckpt.index"]
    exports += ["serving/saved_model.pb", "serving/variables/data", "eval_results.json"]
    for name in [*exports, "README.md", "labels.txt"]:
        Path(source, name).parent.mkdir(parents=True, exist_ok=True)
        Path(source, name).write_text("dense")
    with pytest.warns(PruningWarning, match=r"left out.*model\.ONNX"):
        prune(source, "out")
    assert not any(Path("out", name).exists() for name in exports)
    assert Path("out/labels.txt").read_text() == "dense"
    assert Path("out/README.md").read_text().startswith("> **This model was pruned.**")


@pytest.mark.slow
def test_a_shrunk_keras_folder_keeps_its_other_files():
    layers = [keras.Input([4]), keras.layers.Dense(16), keras.layers.Dense(2)]
    keras.Sequential(layers).save("folder", zipped=False)
    Path("folder/LICENSE").write_text("terms")
    prune_checkpoint("folder", "out", Recipe(shrink=0.5))
    assert Path("out/LICENSE").read_text() == "terms"
    assert keras.saving.load_model("out").layers[0].units == 8
