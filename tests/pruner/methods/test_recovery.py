import itertools

import keras
import numpy as np
import pytest

from pruner import PrunerError, Recipe, prune_checkpoint, prune_model, shrink_model
from pruner.methods.divergence import divergence
from pruner.methods.recovery import distillation, training
from tests.pruner.methods.samples import (
    correlated,
    dense,
    relative_error,
    sequential,
    weight_bytes,
)

pytestmark = pytest.mark.usefixtures("times_by_size")
X, UNSEEN = correlated(512, 16) / 3, correlated(128, 16, seed=1) / 3
SPARSE = {"sparsity": 0.7, "block": (2, 2)}


def network(**options):
    norm = keras.layers.BatchNormalization(name="norm", moving_mean_initializer="ones", **options)
    first, *rest = (dense(n, f"d{n}", "tanh", **options) for n in (32, 24))
    return sequential([16], first, norm, *rest, dense(4, "last", **options))


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "share"), [("float32", 0.9), ("bfloat16", 0.95)])
def test_it_lowers_the_error_and_holds_masks_statistics_and_skipped_weights(dtype, share):
    plain, recovered, expected = (network(dtype=dtype) for _ in range(3))
    settings = {**SPARSE, "rules": [{"match": "last/*", "skip": True}]}
    prune_model(plain, Recipe(**settings), X, UNSEEN)

    report = prune_model(recovered, Recipe(**settings, recover={"epochs": 8}), X, UNSEEN)

    errors = [relative_error(own(UNSEEN), expected(UNSEEN)) for own in (recovered, plain)]
    assert errors[0] < share * errors[1]
    for name in ("d32", "d24"):
        kernel = np.asarray(recovered.get_layer(name).kernel.numpy(), "float32")
        blocks = (kernel == 0).reshape(-1, 2, kernel.shape[1] // 2, 2).all(axis=(1, 3))
        assert 4 * blocks.sum() == report[f"{name}/kernel"].removed
    assert weight_bytes(recovered.layers[-1]) == weight_bytes(expected.layers[-1])
    assert weight_bytes(recovered.layers[1])[2:] == weight_bytes(expected.layers[1])[2:]


@pytest.mark.slow
def test_a_shrunk_model_recovers_at_its_new_widths():
    model = network()
    plain, _ = shrink_model(model, Recipe(shrink=0.5), X, UNSEEN)
    small, _ = shrink_model(model, Recipe(shrink=0.5, recover={"epochs": 3}), X, UNSEEN)
    assert [w.shape for w in small.weights] == [w.shape for w in plain.weights]
    errors = [relative_error(own(UNSEEN), model(UNSEEN)) for own in (small, plain)]
    assert errors[0] < 0.97 * errors[1]


@pytest.mark.slow
def test_a_step_size_that_is_far_too_large_leaves_the_weights_as_they_were(monkeypatch):
    monkeypatch.setattr(training, "_FIRST_RATE", 1e4)
    ruined, untrained = network(), network()
    recipe = Recipe(**SPARSE, method="magnitude")
    prune_model(untrained, recipe)

    report = prune_model(ruined, Recipe(**recipe.model_dump() | {"recover": {}}), X)

    assert weight_bytes(ruined) == weight_bytes(untrained)
    assert report.remarks == ("Recovery found no better weights, so it changed none",)


@pytest.mark.slow
def test_minutes_end_it_on_a_clock_that_counts_steps(monkeypatch):
    steps, now, loss = itertools.count(1), [0], distillation._loss

    def counted(*arguments):
        now[0] = next(steps)
        return loss(*arguments)

    monkeypatch.setattr(distillation, "_loss", counted)
    monkeypatch.setattr(training, "monotonic", lambda: now[0])
    prune_model(network(), Recipe(**SPARSE, recover={"epochs": 1000, "minutes": 2}), X)
    assert 110 <= now[0] <= 120


def test_divergence_is_kullback_leibler_for_logits_and_for_probabilities():
    logits = np.random.default_rng(0).normal(size=(2, 5, 7)).astype("float32")
    p, q = np.exp(logits) / np.exp(logits).sum(-1, keepdims=True)
    expected = np.mean(np.sum(p * np.log(p / q), axis=-1))
    np.testing.assert_allclose(divergence("logits", logits[:1], logits[1:]), expected, 1e-4)
    np.testing.assert_allclose(divergence("probabilities", [p], [q]), expected, 1e-4)
    np.testing.assert_allclose(divergence("other", [p], [q]), relative_error(q, p) ** 2, 1e-4)


def test_a_saved_model_is_refused(tmp_path):
    network().export(str(tmp_path / "saved"), verbose=False)
    (tmp_path / "never-read.npz").touch()
    recipe = Recipe(**SPARSE, recover={}, calibration={"data": tmp_path / "never-read.npz"})
    with pytest.raises(PrunerError, match="needs a Keras or Hugging Face one"):
        prune_checkpoint(tmp_path / "saved", tmp_path / "out", recipe)


def test_the_divergence_of_a_choice_among_tokens_is_taken_within_each_sample():
    logits = np.random.default_rng(0).normal(size=(4, 6)).astype("float32")
    shifted, masks = logits + np.arange(4, dtype="float32")[:, None], [logits > -1]
    assert divergence("logits", [logits], [shifted], masks).numpy() == pytest.approx(0, abs=1e-6)
