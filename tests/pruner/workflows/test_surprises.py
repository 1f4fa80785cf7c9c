"""Ordinary models and recipes on which a run could mislead."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

from pruner import (
    PrunerError,
    PruningWarning,
    Recipe,
    compare,
    prune_checkpoint,
    prune_model,
    shrink_model,
)
from tests.pruner.methods.samples import correlated, dense, mlp, sequential

pytestmark = pytest.mark.usefixtures("times_by_size")
X, HALF = correlated(128, 16), Recipe(shrink=0.5)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float64", "uint8", "int64"])
def test_samples_need_not_have_the_type_of_the_input(dtype):
    small, _ = shrink_model(mlp(), HALF, np.abs(X).astype(dtype))
    assert small.layers[0].units == 12


@pytest.mark.slow
def test_a_model_that_needs_long_input_is_checked_on_its_samples():
    model = sequential([None, 1], layers.Conv1D(8, 100, strides=20), layers.Conv1D(2, 1))
    assert shrink_model(model, HALF, correlated(32, 200, 1))[0].layers[0].filters == 4
    with pytest.raises(PrunerError, match="small random batch"):
        shrink_model(model, HALF)


def test_positions_that_keras_masks_do_not_count():
    embedding = layers.Embedding(50, 16, mask_zero=True)
    model = sequential([8], embedding, dense(24, "a", "relu"), dense(5, "b", "softmax"))
    tokens = np.random.default_rng(0).integers(1, 50, (64, 8)) * (np.arange(8) < 2)

    small, report = shrink_model(model, HALF, evaluation=tokens)

    same = np.argmax(small(tokens), -1) == np.argmax(model(tokens), -1)
    assert report.comparison.pruned == pytest.approx(same[:, :2].mean())
    assert same[:, :2].mean() != same.mean()


@pytest.mark.slow
def test_the_first_key_is_the_main_output_and_a_ruined_other_one_misses_the_goal():
    inputs = keras.Input([16])
    box = dense(4, "box")(dense(24, "hidden", "relu")(inputs))
    model = keras.Model(inputs, {"label": dense(3, "label", "softmax")(inputs), "box": box})
    assert compare(model, model, (X, np.argmax(model(X)["label"], -1))).dense == 1

    with pytest.raises(PrunerError, match=r"was missed.*relative error of .* in output box"):
        shrink_model(model, Recipe(shrink=0.9, goal={"max_drop": 0.01}), evaluation=X)
    with pytest.warns(PruningWarning, match=r"relative error of .* in output box"):
        _, report = shrink_model(model, Recipe(shrink=0.9), evaluation=X)
    assert (report.comparison.metric, report.comparison.drop) == ("agreement", 0)


def test_a_model_that_is_random_in_inference_is_named_so():
    class Sampling(layers.Layer):
        def call(self, mean):
            return mean + tf.random.normal(tf.shape(mean))

    with pytest.raises(PrunerError, match="random even in inference"):
        shrink_model(sequential([16], dense(24, "a"), dense(4, "b"), Sampling()), HALF)


def pruned():
    model = mlp()
    prune_model(model, Recipe(pattern="2:4"))
    return model


def classifier():
    return sequential([16], dense(24, "a"), dense(1, "b", "sigmoid"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "settings", "data", "message"),
    [
        (pruned, {}, [X], "filled zeros"),
        (lambda: mlp(kernel_constraint="non_neg"), {}, [X], "without regard to its constraint"),
        (mlp, {}, [X, X], "the evaluation data is the calibration data"),
        (classifier, {"goal": {"max_drop": "1%"}}, [X], "may not show in only 16 samples"),
        (mlp, {"rules": [{"match": "b/kernel", "shrink": 0.5}]}, [], "b, but it stays whole"),
    ],
)
def test_it_warns(make, settings, data, message):
    with pytest.warns(PruningWarning, match=message):
        shrink_model(make(), Recipe(shrink=0.25, **settings), *data)


def test_recipes_mean_what_they_look_like():
    assert Recipe(shrink=0.5, recover=True).recover.epochs == 1
    with pytest.raises(ValueError, match=r"write 1% or 0\.01"):
        Recipe(shrink="auto", goal={"max_drop": 1})
    with pytest.raises(ValueError, match="takes no block"):
        Recipe(shrink=0.5, block="4x4")


@pytest.mark.slow
def test_the_rules_of_a_search_carry_its_multiple():
    model = mlp()
    small, report = shrink_model(model, Recipe(shrink="auto", goal={"speedup": 1.3}, multiple=5), X)
    assert shrink_model(model, Recipe(rules=report.rules))[0].count_params() == small.count_params()
    assert report.rules[0]["multiple"] == 5


def test_missing_data_is_a_warning_in_a_dry_run_and_otherwise_an_error(tmp_path):
    mlp().save(tmp_path / "m.keras")
    recipe = Recipe(sparsity=0.5, calibration={"data": tmp_path / "none.npz"})
    with pytest.warns(PruningWarning, match=r"none\.npz cannot be read"):
        prune_checkpoint(tmp_path / "m.keras", None, recipe, dry_run=True)
    with pytest.raises(PrunerError, match=r"none\.npz cannot be read"):
        prune_checkpoint(tmp_path / "m.keras", tmp_path / "out.keras", recipe)
    assert not (tmp_path / "out.keras").exists()
