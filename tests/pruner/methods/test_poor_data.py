"""Data and arithmetic on which a refit could do harm."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.ops import gen_math_ops

from pruner import PrunerError, PruningWarning, Recipe, prune_model
from pruner.methods.calibration import solver
from tests.pruner.methods.samples import (
    correlated,
    dense,
    mlp,
    relative_error,
    sequential,
    weight_bytes,
)

pytestmark = pytest.mark.slow

X = correlated(80, 16)
HALF = Recipe(sparsity=0.5, block=(2, 2))
settings = tf.config.experimental


@pytest.mark.parametrize(
    "data",
    [X[:1], X[:3], X * (np.arange(16) % 2), np.zeros_like(X), np.ones_like(X), X[:, :1] * X[0]],
    ids=["one sample", "three samples", "dead inputs", "zeros", "constant", "rank one"],
)
@pytest.mark.filterwarnings("ignore:the calibration data is too scarce")
def test_poor_data_gives_modest_weights(data):
    model = mlp()
    report = prune_model(model, HALF, data)
    assert report.sparsity == 0.5
    assert all(np.abs(kernel).max() < 3 for kernel in model.get_weights()[::2])
    assert np.isfinite(model(X)).all()


def test_an_input_that_barely_fires_gets_no_huge_weights():
    model, data = mlp(), X.copy()
    data[:, 0] = 0
    data[0, 0] = 1e-4
    prune_model(model, Recipe(sparsity=0.5, block=(4, 1)), data)
    assert np.abs(model.get_weights()[0]).max() < 3


@pytest.mark.parametrize("method", ["wanda", "reconstruct"])
@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (X[:1], "too few different rows, 1 for 16"),
        (np.zeros_like(X), "too few different rows, 1 for 16"),
        (np.tile(X[:3], (30, 1)), "too few different rows, 2 for 16"),
        (5 + 1e-6 * X, "the same for every sample"),
    ],
    ids=["one sample", "zeros", "three samples repeated", "differences of rounding"],
)
def test_scarce_or_uniform_data_is_named_and_gives_plain_masking(data, cause, method):
    model, masked = mlp(), mlp()
    prune_model(masked, HALF)
    with pytest.warns(PruningWarning, match=f"too scarce or too uniform.*{cause}"):
        report = prune_model(model, Recipe(sparsity=0.5, block=(2, 2), method=method), data)
    assert weight_bytes(model) == weight_bytes(masked)
    assert (report["a/kernel"].method, report["a/kernel"].error) == ("magnitude", None)


def test_a_layer_behind_dead_units_falls_back_alone():
    model = mlp()
    model.weights[1].assign(np.full(24, -1e4))
    report = prune_model(model, HALF, X)
    assert (report["a/kernel"].method, report["b/kernel"].method) == ("reconstruct", "magnitude")
    assert "the same for every sample" in report["b/kernel"].note


def test_one_image_has_enough_rows_for_a_convolution():
    model = sequential([16, 16, 4], keras.layers.Conv2D(4, 3, name="conv"))
    report = prune_model(model, HALF, correlated(1, 16, 16, 4))
    assert report["conv/kernel"].method == "reconstruct"
    assert "Quality was not measured: one distinct sample" in str(report)


@pytest.fixture
def tensor_float_32(monkeypatch):
    """Rounds the operands of matrix products to 10 bits while TensorFlow would on a GPU."""

    def rounded(x):
        if x.dtype != tf.float32 or not settings.tensor_float_32_execution_enabled():
            return x
        return tf.bitcast(tf.bitwise.bitwise_and(tf.bitcast(x, tf.int32) + 4096, -8192), x.dtype)

    def rounding(product):
        return lambda a, b, **options: product(rounded(a), rounded(b), **options)

    for name in ("mat_mul", "batch_mat_mul_v2", "batch_mat_mul_v3"):
        monkeypatch.setattr(gen_math_ops, name, rounding(getattr(gen_math_ops, name)))
    was_enabled = settings.tensor_float_32_execution_enabled()
    settings.enable_tensor_float_32_execution(True)
    assert tf.constant([[[1.0001]]]) @ tf.ones([1, 1, 1]) == 1
    yield
    settings.enable_tensor_float_32_execution(was_enabled)


@pytest.mark.usefixtures("tensor_float_32")
@pytest.mark.parametrize(("rank", "features", "mean"), [(8, 1024, 0), (2, 256, 0), (4, 512, 30)])
def test_tensor_float_32_changes_no_weight(rank, features, mean):
    random = np.random.default_rng(0)
    x = random.normal(size=(600, rank)) @ random.normal(size=(rank, features)) + mean
    x, results = x.astype("float32"), []
    for is_enabled in (True, False):
        settings.enable_tensor_float_32_execution(is_enabled)
        model = sequential([features], dense(8, "a"))
        before = x[500:] @ model.get_weights()[0] + model.get_weights()[1]
        prune_model(model, Recipe(sparsity=0.5, block=(4, 4)), x[:500])
        assert settings.tensor_float_32_execution_enabled() == is_enabled
        kernel, bias = model.get_weights()
        assert relative_error(x[500:] @ kernel + bias, before) < 0.02
        results.append(weight_bytes(model))
    assert results[0] == results[1]


@pytest.mark.usefixtures("tensor_float_32")
def test_the_callers_precision_is_restored_after_an_error():
    with pytest.raises(PrunerError, match="overflows"):
        prune_model(mlp(), HALF, X * 1e25)
    assert settings.tensor_float_32_execution_enabled()


@pytest.mark.parametrize("factor", [3, -1, np.nan])
def test_a_refit_that_is_worse_than_masking_is_not_applied(monkeypatch, factor):
    refit = solver.LeastSquares.refit
    monkeypatch.setattr(solver.LeastSquares, "refit", lambda *args: factor * refit(*args))
    model, masked = mlp(), mlp()
    prune_model(masked, HALF)
    report = prune_model(model, HALF, X)
    assert weight_bytes(model) == weight_bytes(masked)
    assert report["b/kernel"].note == "only masked: a refit was no better"
