"""Outputs are matched by name, and a large offset in one does not hide what pruning cost."""

import keras
import numpy as np
import pytest
from keras import layers

from pruner import compare

X = np.random.default_rng(0).normal(size=(200, 6)).astype("float32")


def two_heads():
    x = keras.Input([6])
    return keras.Model(x, {name: layers.Dense(4, "softmax")(x) for name in ("kind", "colour")})


@pytest.mark.slow
def test_a_model_agrees_with_its_own_saved_model_whatever_the_order_of_its_outputs(tmp_path):
    model = two_heads()
    model.export(tmp_path, verbose=False)
    assert compare(model, tmp_path, X).worst_drop == 0


def test_a_dict_of_labels_goes_by_the_names_of_the_outputs():
    model = two_heads()
    labels = {name: np.argmax(y, -1) for name, y in model(X).items()}

    both = compare(model, model, (X, labels))
    second = compare(model, model, (X, {"colour": labels["colour"]}))

    assert (both.metric, both.dense, both.further_drops[0].metric) == ("accuracy", 1, "accuracy")
    assert (second.metric, second.further_drops[0].metric) == ("agreement", "accuracy")


@pytest.mark.parametrize("offset", [0, 1000])
def test_a_regression_is_also_measured_about_its_mean_if_that_is_large(offset):
    def regression(scale):
        kernel, bias = map(keras.initializers.Constant, (scale, [offset, offset / 10]))
        return keras.Sequential([keras.Input([6]), layers.Dense(2, None, True, kernel, bias)])

    dense, halved = regression(1), regression(0.5)
    old, new = np.asarray(dense(X), float), np.asarray(halved(X), float)
    origin = old.mean(0) if offset else 0

    found = compare(dense, halved, X)

    assert found.drop == pytest.approx(np.linalg.norm(new - old) / np.linalg.norm(old))
    assert found.worst_drop == pytest.approx(
        np.linalg.norm(new - old) / np.linalg.norm(old - origin)
    )
