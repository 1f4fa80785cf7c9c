import keras
import numpy as np
import pytest

from pruner import Recipe, compute_mask, prune_model
from pruner.methods.calibration import solver
from pruner.methods.importance import Importance
from tests.pruner.methods.samples import (
    correlated,
    dense,
    mlp,
    relative_error,
    sequential,
    weight_bytes,
)

pytestmark = pytest.mark.slow

X = correlated(64, 16)
METHODS = ["magnitude", "wanda", "reconstruct"]


def least_squares(x, y, mask):
    """NumPy's best fit of each output from the inputs that it keeps."""
    best = np.zeros(mask.shape)
    for column, kept in enumerate(mask.T):
        best[kept, column] = np.linalg.lstsq(x[:, kept], y[:, column])[0]
    return best


def with_ones(x):
    return np.column_stack([np.asarray(x, "float64"), np.ones(len(x))])


@pytest.fixture
def undamped(monkeypatch):
    monkeypatch.setattr(solver, "_damping", lambda moments, _: 1e-9 * (moments.mean_squares() + 1))


@pytest.fixture
def without_gradients(monkeypatch):
    monkeypatch.setattr(Importance, "knows", lambda *_: False)


@pytest.mark.usefixtures("undamped")
def test_each_row_counts_by_the_norm_of_the_outputs_gradient():
    model = sequential([16], dense(24, "a", "relu"), dense(1, "b"))
    products = with_ones(X) @ np.vstack(model.layers[0].get_weights())
    norms = np.linalg.norm((products > 0) * model.get_weights()[2].T, axis=1, keepdims=True)
    roots = np.sqrt(norms / norms.mean() + 0.02)

    prune_model(model, Recipe(sparsity=0.5, block=(2, 1)), X, correlated(8, 16, seed=1))

    fitted = np.vstack(model.layers[0].get_weights())
    expected = least_squares(roots * with_ones(X), roots * products, fitted != 0)
    np.testing.assert_allclose(fitted, expected, atol=1e-3)


@pytest.mark.usefixtures("undamped", "without_gradients")
@pytest.mark.parametrize("amount", [{"sparsity": 0.5}, {"pattern": "2:4"}, {"threshold": 0.7}])
def test_each_layer_gets_the_least_squares_fit_of_pruned_inputs_to_dense_outputs(amount):
    model = mlp()
    first, second = model.layers
    targets = [with_ones(X) @ np.vstack(first.get_weights()), model(X).numpy()]

    prune_model(model, Recipe(**amount, block=(2, 2)), X, X)

    for layer, x, y in zip((first, second), (X, first(X)), targets, strict=True):
        fitted = np.vstack(layer.get_weights())
        assert 0 < np.mean(fitted == 0) < 0.9
        np.testing.assert_allclose(fitted, least_squares(with_ones(x), y, fitted != 0), atol=1e-3)


@pytest.mark.parametrize("use_bias", [False, True])
def test_without_a_free_bias_the_refit_is_the_exact_ridge_solution(use_bias, monkeypatch):
    monkeypatch.setattr(solver, "_LEAST_NOISE", 1)  # The most that a fit can leave unexplained.
    model = sequential([16], dense(8, "a", use_bias=use_bias))
    x, (before, *bias) = X.astype("float64"), model.get_weights()
    rules = [{"match": "a/bias", "skip": True}] if use_bias else []

    report = prune_model(model, Recipe(sparsity=0.6, block=(4, 1), rules=rules), X, X)

    squares = np.mean(x * x, axis=0)
    ridge = np.diag(np.sqrt(16 * (squares + np.median(squares))))
    stacked, after = np.vstack([x, ridge]), model.get_weights()[0]
    expected = least_squares(stacked, stacked @ before, after != 0)
    np.testing.assert_allclose(after, expected, atol=3e-4)
    np.testing.assert_array_equal(model.get_weights()[1:], bias)
    assert report["a/kernel"].note is None


@pytest.mark.usefixtures("undamped", "without_gradients")
def test_a_layer_that_joins_a_skip_connection_fits_the_sum():
    inputs = keras.Input([16])
    skip, hidden = dense(8, "skip")(inputs), dense(12, "hidden", "relu")(inputs)
    model = keras.Model(inputs, skip + dense(8, "out")(hidden))
    before = model(X).numpy()

    report = prune_model(model, Recipe(sparsity=0.5), X, X)

    fitted = np.vstack(model.get_layer("out").get_weights())
    hidden, skip = (model.get_layer(name)(X).numpy() for name in ("hidden", "skip"))
    assert report["out/kernel"].error == pytest.approx(relative_error(model(X), before), rel=1e-3)
    expected = least_squares(with_ones(hidden), before - skip, fitted != 0)
    np.testing.assert_allclose(fitted, expected, atol=1e-3)


def test_a_wide_layer_whose_inputs_are_nearly_dependent_loses_almost_nothing():
    random = np.random.default_rng(0)
    x = (random.normal(size=(2000, 8)) @ random.normal(size=(8, 2048))).astype("float32")
    model = sequential([2048], dense(8, "a"))
    before = model(x)
    prune_model(model, Recipe(sparsity=0.5, block=(4, 4)), x)
    assert relative_error(model(x), before) < 0.01
    assert np.abs(model.get_weights()[0]).max() < 3


@pytest.mark.parametrize("amount", [{"sparsity": 0.5}, {"threshold": 0.7}])
def test_wanda_weighs_magnitudes_by_input_size_and_changes_no_kept_weight(amount):
    model = sequential([16], dense(8, "a"))
    kernel, bias = model.get_weights()
    sizes = kernel * np.sqrt(np.mean(X * X, axis=0))[:, None]

    prune_model(model, Recipe(**amount, block=(2, 2), method="wanda"), X, X)

    mask = compute_mask(sizes, **amount, block=(2, 2))
    assert weight_bytes(model) == [np.where(mask, kernel, 0).tobytes(), bias.tobytes()]


@pytest.mark.parametrize("allocation", ["uniform", "global", "erk"])
def test_magnitude_is_the_same_with_data_and_reports_the_error(allocation):
    recipe = Recipe(sparsity=0.6, block=(2, 2), allocation=allocation, method="magnitude")
    plain, measured = mlp(), mlp()
    prune_model(plain, recipe)
    report = prune_model(measured, recipe, X)
    assert weight_bytes(measured) == weight_bytes(plain)
    assert 0 < report["a/kernel"].error < 1


def test_each_method_beats_the_last_on_unseen_data():
    unseen, errors = correlated(200, 16, seed=1), []
    for method in METHODS:
        model = mlp()
        before = model(unseen)
        report = prune_model(model, Recipe(sparsity=0.6, method=method), X)
        errors.append(relative_error(model(unseen), before))
    assert errors[2] < 0.8 * errors[1] < 0.8 * errors[0]
    assert report["a/kernel"].note == "bias refitted"
    assert report["a/bias"].skipped == "refitted, not pruned"


@pytest.mark.parametrize("method", METHODS[1:])
@pytest.mark.parametrize(
    "options",
    [
        {"sparsity": 0.5, "block": (3, 5), "pooling": "max"},
        {"sparsity": 0.25, "block": (-1, 1)},
        {"sparsity": 0.75, "block": (2, 4), "balanced": True},
        {"pattern": "1:4", "block": (2, 1)},
        {"sparsity": 0.5, "block": (4, 1), "layout": "oi"},
    ],
    ids=str,
)
def test_the_zeros_have_the_structure_that_a_rule_asks_for(method, options):
    model = mlp()
    untouched = weight_bytes(model)[2:]

    prune_model(model, Recipe(method=method, rules=[{"match": "a/kernel", **options}]), X)

    # Only a mask of that structure is left as it is by pruning it again.
    kernel = model.get_weights()[0]
    np.testing.assert_array_equal(compute_mask(kernel, **options), kernel != 0)
    assert not np.signbit(kernel[kernel == 0]).any()
    assert weight_bytes(model)[2:] == untouched


@pytest.mark.parametrize("method", METHODS[1:])
@pytest.mark.parametrize("allocation", ["global", "erk"])
def test_a_shared_budget_is_met_and_ignores_the_scale_of_a_layer(method, allocation):
    recipe, shares = Recipe(sparsity=0.625, block=(2, 2), allocation=allocation, method=method), []
    for scale in (1, 1024):
        model = mlp()
        model.weights[2].assign(scale * model.weights[2])
        report = prune_model(model, recipe, X)
        assert sum(np.sum(kernel == 0) for kernel in model.get_weights()[::2]) == 360
        shares.append(report["a/kernel"].sparsity)
    assert shares[0] == shares[1] != 0.625
