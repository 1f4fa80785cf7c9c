"""A model's loss says what its outputs and labels mean, in memory and in every kind of file."""

import keras
import numpy as np
import pytest
from keras import layers, losses

from pruner import PrunerError, compare
from pruner.formats import open_checkpoint
from pruner.models.keras.model import open_keras

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(200, 6)).astype("float32")


def compiled(outputs, loss, activation=None):
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input([6]), layers.Dense(outputs, activation)])
    model.compile("sgd", loss)
    return model


def custom_loss(labels, outputs):
    return outputs - labels


@pytest.mark.parametrize("name", ["m.keras", "m.h5", "folder"])
@pytest.mark.parametrize(
    ("activation", "loss", "task"),
    [
        (None, losses.SparseCategoricalCrossentropy(from_logits=True), "logits"),
        (None, [losses.BinaryCrossentropy(from_logits=True)], "binary logits"),
        ("sigmoid", "mse", "scores"),
        ("sigmoid", losses.categorical_crossentropy, "probabilities"),
        (None, "categorical_hinge", "logits"),
        (None, custom_loss, "other"),
    ],
)
def test_a_file_keeps_what_its_loss_says(tmp_path, name, activation, loss, task):
    path = tmp_path / name
    compiled(3, loss, activation).save(path, **({"zipped": False} if name == "folder" else {}))
    with open_checkpoint(path) as checkpoint:
        assert open_keras(path, checkpoint).task == task


@pytest.mark.parametrize("ignored", [0, 255])
def test_the_class_that_the_loss_ignores_is_not_scored(ignored):
    model = compiled(3, losses.SparseCategoricalCrossentropy(ignore_class=ignored), "softmax")
    predicted = np.argmax(model(X), -1)
    labels = np.where(X[:, 0] > 1, 1, np.where(X[:, 1] > 0.5, ignored, predicted)).astype("uint8")

    found = compare(model, model, (X, labels))

    assert found.samples == np.sum(labels != ignored)
    assert found.dense == pytest.approx(np.mean((predicted == labels)[labels != ignored]))


def test_minus_one_means_no_only_to_a_hinge_loss():
    hinge, logistic = compiled(1, "hinge"), compiled(1, "binary_crossentropy", "sigmoid")
    predicted = np.sign(hinge(X))[:, 0]
    labels = np.where(X[:, 0] > 1, -predicted, predicted)

    found = compare(hinge, hinge, (X, labels))

    assert (found.samples, found.dense) == (200, pytest.approx(np.mean(labels == predicted)))
    with pytest.raises(PrunerError, match="write no as 0"):
        compare(logistic, logistic, (X, labels))
