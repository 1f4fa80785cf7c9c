"""The gradient-weighted fit, against gradients that TensorFlow and torch take themselves."""

from contextlib import closing

import keras
import numpy as np
import pytest
import tensorflow as tf

from pruner import Recipe, prune_model, shrink_model
from pruner.data.disk_list import DiskList
from pruner.methods.calibration.moments import Moments
from pruner.methods.divergence import RandomDirections
from pruner.methods.importance import Importance
from pruner.models.keras.model import KerasModel
from tests.pruner.methods.samples import correlated, dense, relative_error, sequential


def ones(outputs):
    return [np.ones(y.shape, "float32") for y in outputs]


def gradients_of(model, kernels, inputs):
    with closing(DiskList()) as batches:
        batches.append(inputs)
        with closing(model.sequential_pass(kernels, batches)) as layer_pass:
            [found] = layer_pass.output_gradients(ones)
    return found


def test_weighted_moments_are_numpys_however_the_rows_are_batched():
    x, y = correlated(100, 5) + 30, correlated(100, 3, seed=1)
    weights, moments = np.random.default_rng(0).random(100).astype("float32") ** 3, Moments()
    for rows in np.split(np.arange(100), [1, 30, 31]):
        moments.add(*(tf.constant(a[None, rows]) for a in (x, y, weights[:, None])))
    products = np.cov(x, y, rowvar=False, aweights=weights, ddof=0) * weights.sum()
    np.testing.assert_allclose(moments.xx[0], products[:5, :5], rtol=1e-3, atol=1e-3)
    np.testing.assert_allclose(moments.xy[0], products[:5, 5:], rtol=1e-3, atol=1e-3)
    np.testing.assert_allclose(moments.x[0, 0], np.average(x, 0, weights), rtol=1e-5)
    assert moments.effective_rows == pytest.approx(weights.sum() ** 2 / (weights**2).sum())


def test_keras_gradients_are_taken_before_the_activation_and_after_a_batch_norm():
    layers = keras.layers
    first, second = layers.Conv2D(4, 3, activation="tanh", name="a"), layers.Conv2D(6, 2, name="b")
    norm = layers.BatchNormalization(gamma_initializer="random_normal")
    rest = [layers.ReLU(), layers.Flatten(), dense(2, "c", "sigmoid")]
    model, x = sequential([6, 6, 2], first, second, norm, *rest), correlated(3, 6, 6, 2)
    with tf.GradientTape() as tape:
        product = tf.nn.conv2d(x, first.kernel, 1, "VALID") + first.bias
        y = normalised = norm(second(tf.tanh(product)))
        for layer in rest:
            y = layer(y)
    expected = tape.gradient(y, {"a/kernel": product, "b/kernel": normalised})

    found = gradients_of(KerasModel(model), expected, x)

    for name, gradient in expected.items():
        rows = np.reshape(gradient, [1, -1, gradient.shape[-1]])
        np.testing.assert_allclose(found[name], rows, atol=1e-6)


@pytest.mark.parametrize("task", ["logits", "probabilities"])
def test_a_sure_classifier_still_has_a_gradient_of_its_margin(task):
    logits = tf.Variable([[9.0, -9.0, -20.0], [0.0, 1.0, 25.0]])
    with tf.GradientTape() as tape:
        y = tf.nn.softmax(logits) if task == "probabilities" else logits * 1
        total = tf.reduce_sum(y * RandomDirections(task)([y])[0])
    np.testing.assert_allclose(
        tape.gradient(total, logits), [[1, -1, 0], [-0.27, -0.73, 1]], atol=0.05
    )


@pytest.mark.slow
@pytest.mark.parametrize("amount", [{"shrink": 0.75}, {"sparsity": 0.75}], ids=str)
def test_weighting_helps_a_model_whose_output_reads_one_token(monkeypatch, amount):
    def tokens(seed):
        """The first token lies in a subspace of its own."""
        x = 2 * correlated(256, 16, 24, seed=seed)
        x[:, 0] = np.tile(correlated(256, 4, seed=seed + 10), 6)
        return x

    def error():
        first_token = keras.layers.Lambda(lambda x: x[:, 0])
        model = sequential([16, 24], dense(64, "a", "tanh"), dense(24, "b"), first_token)
        expected, recipe = model(tokens(1)), Recipe(**amount)
        if recipe.shrinks:
            model, _ = shrink_model(model, recipe, tokens(0))
        else:
            prune_model(model, recipe, tokens(0))
        return relative_error(model(tokens(1)), expected)

    weighted = error()
    monkeypatch.setattr(Importance, "knows", lambda *_: False)
    assert weighted < 0.7 * error()
