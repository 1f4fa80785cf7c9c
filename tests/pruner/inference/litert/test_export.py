import subprocess
import sys
import warnings
from pathlib import Path

import keras
import numpy as np
import pytest

import pruner
from pruner import PrunerError, PruningWarning
from pruner.cli import main
from tests.pruner.inference.litert.files import (
    assert_close,
    assert_file_matches,
    run_file,
    run_integers,
)
from tests.pruner.inference.sparse_models import dense_model, random_input, sparsify

CONFIGS = Path(__file__).parents[4] / "configs"

pytestmark = pytest.mark.usefixtures("exporting")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("recipe", "int8", "times_smaller", "tolerance"),
    [("litert-float", False, 8, 1e-5), ("litert-int8", True, 7, 0.03)],
)
def test_the_shipped_recipes_reach_the_sparse_kernels(recipe, int8, times_smaller, tolerance):
    model = dense_model(1024, 256, (1, 1), 0, activation="relu")
    pruner.prune_model(model, pruner.Recipe.from_yaml(CONFIGS / f"{recipe}.yaml"))
    report = pruner.export_litert(model, "m.tflite", sparse_int8=int8)
    assert [(w.shape, w.encoding) for w in report.weights] == [((1024, 256), "sparse")]
    assert report.sparse.size == Path("m.tflite").stat().st_size
    assert report.times_smaller > times_smaller
    assert report.error < tolerance
    assert_file_matches(model, tolerance)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("inputs", "block", "sparsity", "int8", "encoding", "advice"),
    [
        (256, (1, 4), 0.9, False, "expanded on loading", r"/kernel: .*block: \[4, 1\]"),
        (256, (8, 1), 0.5, False, "expanded on loading", "90% or more"),
        (4096, (8, 1), 0.7, False, "expanded on loading", "80% or more"),
        (256, (4, 1), 0.9, True, "dense", r"block: \[16, 1\]"),
        # The converter's own sparse encoding gives wrong outputs for these three.
        (202, (4, 1), 0.9, False, "expanded on loading", "multiple of 4 inputs"),
        (200, (16, 1), 0.9, True, "dense", "multiple of 16 inputs"),
        (8192, (16, 1), 0.9, True, "dense", "up to 4096 inputs"),
    ],
)
def test_what_cannot_run_faster_is_explained_and_still_right(
    inputs, block, sparsity, int8, encoding, advice
):
    model = dense_model(inputs, 64, block, sparsity)
    with pytest.warns(PruningWarning, match=advice):
        report = pruner.export_litert(model, "m.tflite", sparse_int8=int8)
    assert [weight.encoding for weight in report.weights] == [encoding]
    assert (report.times_smaller > 1.5) == (encoding == "expanded on loading")
    assert_file_matches(model, 0.03 if int8 else 1e-5)


@pytest.mark.slow
def test_the_int8_kernels_limits_are_exact():
    model = dense_model(4096, 32, (16, 1), 0.95)
    kernel = model.layers[0].kernel.numpy()
    kernel[16:, 0] = np.resize([0.1, -0.1], 4080)
    for first_block, encoding in ((0, "sparse"), (0.1, "dense")):
        kernel[:16, 0] = first_block
        model.layers[0].kernel.assign(kernel)
        with warnings.catch_warnings(action="ignore"):
            report = pruner.export_litert(model, "m.tflite", sparse_int8=True, force=True)
        assert report.weights[0].encoding == encoding
        assert_file_matches(model, 0.03)


@pytest.mark.parametrize("int8", [False, True])
def test_a_kernel_of_zeros_alone(int8):
    model = dense_model(64, 32, (1, 1), 1)
    pruner.export_litert(model, "m.tflite", sparse_int8=int8)
    assert_file_matches(model)


def test_convolutions_shrink_without_a_speed_up():
    layers = [
        keras.Input((8, 8, 16)),
        keras.layers.Conv2D(32, 3, strides=2, name="conv"),
        keras.layers.BatchNormalization(),
        keras.layers.DepthwiseConv2D(3, padding="same", depth_multiplier=2, name="depthwise"),
        keras.layers.Conv2DTranspose(16, 3, name="up"),
        keras.layers.Dropout(0.5),
    ]
    model = sparsify(keras.Sequential(layers), (4, 1))
    with pytest.warns(PruningWarning, match="conv/kernel, .*not convolutions"):
        report = pruner.export_litert(model, "m.tflite")
    assert [w.name for w in report.weights] == ["conv/kernel", "depthwise/kernel", "up/kernel"]
    assert report.times_smaller > 3
    assert_file_matches(model)


@pytest.mark.slow
def test_named_inputs_and_outputs_attention_and_shared_or_equal_weights():
    inputs = {
        "Token-Ids": keras.Input((None,), dtype="int32", name="Token-Ids"),
        "extra": keras.Input((64,), name="extra"),
    }
    embedded = keras.layers.Embedding(5, 64)(inputs["Token-Ids"])
    pooled = keras.ops.mean(keras.layers.MultiHeadAttention(2, 32)(embedded, embedded), axis=1)
    shared, twin = keras.layers.Dense(64), keras.layers.Dense(64)
    outputs = {"b": shared(shared(pooled)), "a": twin(inputs["extra"])}
    model = sparsify(keras.Model(inputs, outputs), (8, 1), 0.93)
    twin.kernel.assign(shared.kernel)
    with warnings.catch_warnings(action="ignore"):
        report = pruner.export_litert(model, "m.tflite")
    x = {"Token-Ids": np.int32([[4, 2, 3], [1, 0, 2]]), "extra": random_input(2, 64)}
    assert report.times_smaller > 4
    found = run_file(**x)
    for name, expected in model(x).items():
        np.testing.assert_allclose(found[name], expected, atol=1e-5)


@pytest.mark.slow
def test_models_with_loops_export_at_batch_1():
    sparse = pruner.BlockSparseDense.from_dense(dense_model(32, 32, (8, 8), 0.5).layers[0])
    model = sparsify(keras.Sequential([keras.Input((5, 64)), keras.layers.LSTM(32)]), (4, 1), 0.95)
    model.add(sparse)
    report = pruner.export_litert(model, "m.tflite")
    assert {weight.encoding for weight in report.weights} >= {"sparse"}
    assert_file_matches(model, batch=1)


def test_a_subclassed_model_needs_samples():
    class Subclassed(keras.Model):
        def __init__(self):
            super().__init__()
            self.body = dense_model(64, 32, (4, 1), 0.95)

        def call(self, x):
            return self.body(x)

    model, x = Subclassed(), random_input(20, 64)
    expected = model(x)
    with pytest.raises(PrunerError, match="samples="):
        pruner.export_litert(model, "m.tflite")
    pruner.export_litert(model, "m.tflite", samples=x.astype("float64"))
    np.testing.assert_allclose(run_file(x)["output_0"], expected, atol=1e-5)


@pytest.mark.parametrize(
    ("samples", "message"),
    [
        (np.ones(64), r"takes float32 \(None, 64\), but .* float64 \(\d+,\)"),
        (np.ones((0, 64)), "is empty"),
        (np.full((2, 64), "a"), "takes float32"),
        ("absent.npz", "absent.npz cannot be read"),
        (np.full((2, 64), np.nan), "NaN"),
    ],
)
def test_bad_samples_are_refused(samples, message):
    with pytest.raises(PrunerError, match=message):
        pruner.export_litert(dense_model(64, 8, (4, 1)), "m.tflite", samples=samples)


def test_an_op_that_litert_lacks_is_named():
    inputs = keras.Input((4, 4))
    with pytest.raises(PrunerError, match=r"cannot be converted.*MatrixInverse"):
        pruner.export_litert(keras.Model(inputs, keras.ops.inv(inputs)), "m.tflite")


def test_a_wrong_export_is_not_written(monkeypatch):
    monkeypatch.setattr("pruner.inference.litert.sparse_encoding._obstacle", lambda _: None)
    with pytest.raises(PrunerError, match="differ from the original's"):
        pruner.export_litert(dense_model(8192, 16, (16, 1)), "m.tflite", sparse_int8=True)
    assert not list(Path().iterdir())


def command(capsys, *arguments, status=0):
    with pytest.raises(SystemExit) as stop:
        main(["export", *arguments])
    output = capsys.readouterr()
    assert stop.value.code == status, output.err
    return output


def test_the_command_prints_each_kernel_by_name_and_both_exports(capsys):
    model = dense_model(64, 64, (16, 1), 0.95, name="head")
    model.save("m.keras")
    Path("m.tflite").write_text("mine")
    assert "--force" in command(capsys, "m.keras", "m.tflite", status=1).err
    output = command(capsys, "m.keras", "m.tflite", "--sparse-int8", "--force")
    starts = [line.split()[0] for line in output.out.splitlines() if line.strip(" ─")]
    assert starts[:5] == ["Weights", "head/kernel", "Export", "dense", "sparse"]
    assert_file_matches(model, 0.03)


def test_the_command_takes_a_folder_and_samples_from_a_file(capsys):
    model, x = dense_model(16, 8, (1, 1), 0), random_input(40, 16) * 100
    model.save("model", zipped=False)
    np.savez("samples.npz", x, labels=np.zeros(40))
    output = command(capsys, "model/", "m.tflite", "--full-integer", "--samples", "samples.npz")
    assert "/kernel" in output.out
    assert not output.err
    assert_close(run_integers(x[:1]), model(x[:1]), 0.05)


def test_a_shrunk_model_has_no_zeros_and_gets_no_advice():
    model = dense_model(40, 24, (1, 1), 0)
    report = pruner.export_litert(model, "m.tflite")  # Any warning is an error here.
    assert "prune" not in str(report)
    assert report.times_smaller == report.times_faster == 1
    assert_file_matches(model)


def test_too_many_weights_for_one_file_are_refused_before_the_conversion(monkeypatch):
    monkeypatch.setattr("flatbuffers.Builder.MAX_BUFFER_SIZE", 1 << 17)
    monkeypatch.setattr("keras.export.ExportArchive", None)
    with pytest.raises(PrunerError, match="exceed 2 GiB"):
        pruner.export_litert(dense_model(256, 256, (4, 1), 0.4), "m.tflite")


def test_a_file_whose_stored_zeros_make_it_too_large_is_refused(monkeypatch):
    monkeypatch.setattr("flatbuffers.Builder.MAX_BUFFER_SIZE", 1 << 17)
    with pytest.raises(PrunerError, match="exceed 2 GiB"):
        pruner.export_litert(dense_model(256, 256, (1, 1), 0.55), "m.tflite")
    assert not list(Path().iterdir())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("absent.keras m.tflite", "does not exist"),
        ("m.weights.h5 m.tflite", "a whole model"),
        ("cut.keras cut.keras --force", "must end in .onnx or .tflite"),
        ("cut.keras link.tflite --force", "would replace the input"),
        ("cut.keras m.tflite", "is truncated"),
        ("lambda.keras m.tflite", "safe mode"),
    ],
)
def test_the_command_refuses_bad_files(capsys, arguments, message):
    keras.Sequential([keras.Input((2,)), keras.layers.Lambda(lambda x: x)]).save("lambda.keras")
    Path("cut.keras").write_bytes(Path("lambda.keras").read_bytes()[:200])
    keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)]).save_weights("m.weights.h5")
    Path("link.tflite").symlink_to("cut.keras")
    assert message in command(capsys, *arguments.split(), status=1).err
    assert not Path("m.tflite").exists()


@pytest.mark.slow
def test_help_and_the_missing_extra_need_no_tensorflow():
    script = (
        "import sys; sys.modules.update(tensorflow=None, ai_edge_litert=None); "
        "from pruner.cli import main; main()"
    )
    shown, refused = (
        subprocess.run([sys.executable, "-c", script, "export", *words], capture_output=True)
        for words in (["--help"], ["m.keras", "m.tflite"])
    )
    assert (shown.returncode, refused.returncode) == (0, 1)
    assert b"pip install '.[litert]'" in refused.stderr
