"""`pruner.compare` runs an exported file on the samples of the model that it came from."""

import keras
import numpy as np
import pytest

import pruner
from pruner import PrunerError
from tests.pruner.inference.sparse_models import random_input

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def brief_timing(monkeypatch):
    monkeypatch.setattr("pruner.evaluation.timing._MAX_ROUNDS", 2)


def classifier(seed):
    """Its two inputs have no names of their own, so each copy numbers them differently."""
    keras.utils.set_random_seed(seed)
    first, second = keras.Input((4,)), keras.Input((4,))
    return keras.Model([first, second], keras.layers.Dense(3, "softmax")(first - 2 * second))


@pytest.mark.parametrize("suffix", [".onnx", ".tflite"])
def test_the_figure_is_the_files_and_the_speed_is_against_the_first_model(tmp_path, suffix):
    dense, other, path = classifier(0), classifier(0), tmp_path / f"m{suffix}"
    other.layers[-1].bias.assign([0.3, 0, -0.3])
    (pruner.export_onnx if suffix == ".onnx" else pruner.export_litert)(other, path)
    x = list(random_input(2, 70, 4) * 2 - 1)
    labels = np.argmax(dense(x), axis=1)
    comparison = pruner.compare(dense, path, (x, labels))
    assert comparison.pruned == pytest.approx(np.mean(np.argmax(other(x), axis=1) == labels))
    assert comparison.pruned < comparison.dense == 1
    assert comparison.file_size == path.stat().st_size
    assert "as the first model as given" in str(comparison)


def test_a_file_that_is_first_missing_or_damaged_is_refused(tmp_path):
    model, path, x = classifier(0), tmp_path / "m.onnx", list(random_input(2, 4, 4))
    with pytest.raises(PrunerError, match="does not exist"):
        pruner.compare(model, path, x)
    path.write_text("not a model")
    with pytest.raises(PrunerError, match=r"ONNX Runtime cannot load m\.onnx"):
        pruner.compare(model, path, x)
    with pytest.raises(PrunerError, match="only be the second model"):
        pruner.compare(path, model, x)
