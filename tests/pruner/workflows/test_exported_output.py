"""A recipe whose output is an exported file, judged in the stock runtimes."""

import numpy as np
import onnxruntime
import pytest
from ai_edge_litert.interpreter import Interpreter

from pruner import PrunerError, PruningWarning, Recipe, prune_checkpoint, prune_model
from pruner.inference.runtimes import Runtime
from tests.pruner.methods.samples import correlated, dense, relative_error, sequential

pytestmark = pytest.mark.slow

X, UNSEEN = correlated(512, 16), correlated(64, 16, seed=1)


def network():
    return sequential([16], dense(512, "a", "tanh"), dense(64, "b", "tanh"), dense(8, "c"))


@pytest.fixture
def prune(tmp_path, monkeypatch):
    """Prunes `network()`. A file's time is its size, so that nothing depends on the clock."""

    def time_in_turns(models, batches, seconds=None):
        return [getattr(model, "size", 10**6) for model in models]

    def prune(name, **settings):
        data = {"calibration": {"data": "x.npz"}, "evaluation": {"data": "unseen.npz"}}
        return prune_checkpoint("model.keras", name, Recipe(**data, **settings))

    monkeypatch.setattr("pruner.evaluation.timing.time_in_turns", time_in_turns)
    monkeypatch.chdir(tmp_path)
    network().save("model.keras")
    np.savez("x.npz", X)
    np.savez("unseen.npz", UNSEEN)
    return prune


def test_a_speedup_is_over_the_dense_export_and_the_drop_is_the_files(prune, tmp_path, monkeypatch):
    exports, export = [], Runtime.export
    monkeypatch.setattr(Runtime, "export", lambda *a: exports.append(export(*a)) or exports[-1])

    found = prune("small.onnx", shrink="auto", quantize="int8", goal={"speedup": 2}).comparison

    session = onnxruntime.InferenceSession("small.onnx")
    [outputs] = session.run(None, {session.get_inputs()[0].name: UNSEEN})
    assert found.drop == pytest.approx(relative_error(outputs, network()(UNSEEN)), rel=0.02)
    assert found.file_size == (tmp_path / "small.onnx").stat().st_size
    dense_size = max(file.size for file in exports)
    assert 2 <= found.times_faster == found.times_smaller == dense_size / found.file_size < 2.4
    assert found.export_times_faster == 10**6 / dense_size
    assert 0 < found.quantization_drop < found.drop
    assert len(exports) <= 6


def test_blocks_end_in_a_sparse_litert_file_of_the_size_that_was_asked_for(prune, tmp_path):
    report = prune("sparse.tflite", sparsity="auto", block=(4, 1), goal={"max_size": "100kB"})

    assert 90_000 < (tmp_path / "sparse.tflite").stat().st_size <= 100_000
    run = Interpreter("sparse.tflite").get_signature_runner()
    [outputs] = run(**dict.fromkeys(run.get_input_details(), UNSEEN)).values()
    error = relative_error(outputs, network()(UNSEEN))
    assert report.comparison.drop == pytest.approx(error, rel=0.01)


def test_a_missed_goal_writes_nothing_and_zeros_gain_nothing_in_onnx(prune, tmp_path):
    with pytest.raises(PrunerError, match=r"^the goal of a size of at most 1\.0 kB was missed"):
        prune("out.onnx", shrink=0.5, goal={"max_size": "1kB"})
    assert not list(tmp_path.glob("*out*")) + list(tmp_path.glob(".*"))
    with pytest.warns(PruningWarning, match="zeros gain nothing in ONNX Runtime"):
        prune_checkpoint("model.keras", "out.onnx", Recipe(sparsity=0.5), dry_run=True)


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("out.keras", {"shrink": 0.5, "quantize": "int8"}, "must end in .onnx or .tflite"),
        ("out.onnx", {"shrink": 0.5, "quantize": "full-integer"}, "only for .tflite"),
        ("out.onnx", {"sparsity": 0.5, "goal": {"speedup": 2}}, "speedup needs `shrink`"),
        ("out.keras", {"sparsity": "auto", "goal": {"max_size": 9}}, "zeros make no file smaller"),
    ],
    ids=str,
)
def test_keys_that_do_not_fit_the_output_are_refused_before_any_download(name, settings, message):
    recipe = Recipe(**settings, calibration={"data": "x.npz"})
    with pytest.raises(PrunerError, match=message):
        prune_checkpoint("hf://no/model", name, recipe, dry_run=name.endswith("onnx"))


def test_a_live_model_cannot_be_quantized():
    with pytest.raises(PrunerError, match="quantize applies to an exported file"):
        prune_model(network(), Recipe(sparsity=0.5, quantize="int8"))
