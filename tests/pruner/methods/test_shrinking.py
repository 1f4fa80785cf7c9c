import json
import subprocess
import sys

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

from pruner import PrunerError, PruningWarning, Recipe, prune_checkpoint, prune_model, shrink_model
from pruner.cli import main
from pruner.methods import cut_check
from pruner.methods.calibration import elimination, solver
from pruner.methods.calibration.moments import Moments
from pruner.methods.importance import OutputMetric
from pruner.models.keras.model import KerasModel
from tests.pruner.methods.samples import (
    correlated,
    dense,
    relative_error,
    sequential,
    weight_bytes,
)

pytestmark = pytest.mark.usefixtures("times_by_size")
X, UNSEEN = correlated(256, 16), correlated(64, 16, seed=1)
IMAGES = correlated(48, 6, 6, 3)


def network():
    return sequential([16], dense(64, "a", "relu"), dense(20, "b", "relu"), dense(4, "c"))


def residual_network():
    keras.utils.set_random_seed(0)
    inputs = keras.Input([6, 6, 3])
    x = layers.Conv2D(12, 3, padding="same", activation="relu", name="stem")(inputs)
    for block in "ab":
        y = layers.Conv2D(16, 3, padding="same", activation="relu", name=f"{block}1")(x)
        y = layers.Conv2D(12, 3, padding="same", use_bias=False, name=f"{block}2")(y)
        gamma = keras.initializers.RandomUniform(0.3, 2, seed=1)
        x = layers.ReLU()(x + layers.BatchNormalization(gamma_initializer=gamma)(y))
    return keras.Model(inputs, layers.Conv2D(4, 1, name="head")(x))


def widths(report):
    return {group.name: group.kept for group in report.groups if not group.whole}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"shrink": 0.45}, {"a": 32, "b": 11}),
        ({"shrink": "45%", "multiple": 1}, {"a": 35, "b": 11}),
        ({"shrink": 1}, {"a": 8, "b": 1}),
        ({"shrink": 0.5, "rules": [{"match": "a/*", "skip": True}]}, {"b": 10}),
        ({"rules": [{"match": "a/kernel", "shrink": 0.7, "multiple": 4}]}, {"a": 20}),
    ],
    ids=str,
)
def test_widths_follow_the_recipe_and_the_model_is_unchanged(settings, expected):
    model = network()
    before = weight_bytes(model)

    small, report = shrink_model(model, Recipe(**settings))

    assert widths(report) == expected
    assert {name: small.get_layer(name).units for name in expected} == expected
    assert report.weights - report.removed == small.count_params()
    assert weight_bytes(model) == before
    assert str(report).splitlines()[-1].startswith("Quality was not measured")


def test_without_samples_the_units_that_are_smallest_on_both_sides_go():
    model = sequential([16], dense(10, "a", "relu"), dense(4, "b"))
    first, bias, second, last_bias = model.get_weights()
    kept = np.sort(np.argsort(np.linalg.norm(first, axis=0) * np.linalg.norm(second, axis=1))[4:])

    small, _ = shrink_model(model, Recipe(shrink=0.4))

    expected = [first[:, kept], bias[kept], second[kept], last_bias]
    assert weight_bytes(small) == [array.tobytes() for array in expected]


def test_greedy_removal_is_that_of_refitting_every_candidate_in_numpy(monkeypatch):
    monkeypatch.setattr(solver, "_damping", lambda moments, _: 1e-9 * moments.mean_squares())
    x, y = (correlated(200, n, seed=n).astype("float64") for n in (13, 5))
    owners, gain = np.array([0, 1, 2, 0, 3, 4, 4, 4, -1, 1, 5, 2, 3]), correlated(5, 5)
    moments = Moments()
    moments.add(tf.constant(x[None]), tf.constant(y[None]), tf.ones([1, 200, 1], tf.float64))
    problem = solver.LeastSquares.damped(moments.uncentred(), tf.zeros([1, 13, 5], tf.float64))

    costs = elimination.removal_costs(
        problem, owners, 6, OutputMetric(1, tf.constant(gain[None], tf.float64))
    )

    def error(gone):
        return np.linalg.lstsq(x[:, ~np.isin(owners, gone)], y @ gain)[1].sum() / len(x)

    order, steps = [], []
    while len(order) < 6:
        order.append(min(set(range(6)) - set(order), key=lambda unit: error([*order, unit])))
        steps.append(error(order) - error(order[:-1]))
    assert list(np.argsort(costs)) == order
    np.testing.assert_allclose(costs[order], np.sort(steps), rtol=1e-5)


def test_of_two_large_twins_one_goes_and_the_other_takes_over():
    model = sequential([16], dense(12, "a", "relu"), dense(4, "b"))
    first, bias, second, last_bias = model.get_weights()
    first[:, :2], bias[:2] = 3 * first[:, :1], bias[0]
    model.set_weights([first, bias, second, last_bias])

    small, report = shrink_model(model, Recipe(shrink=1 / 12), X, UNSEEN)

    error = relative_error(small(UNSEEN), model(UNSEEN))
    assert error < 0.01
    assert report.comparison.drop == pytest.approx(error, rel=1e-2)
    assert report.comparison.times_smaller == model.count_params() / small.count_params()


@pytest.mark.slow
def test_a_residual_network_does_far_better_calibrated_and_its_stream_shrinks_too():
    model, unseen = residual_network(), correlated(8, 6, 6, 3, seed=1)
    blind, _ = shrink_model(model, Recipe(shrink=0.25))

    small, report = shrink_model(model, Recipe(shrink=0.25), IMAGES)

    assert widths(report) == {"stem": 9, "a1": 12, "b1": 12}
    errors = [relative_error(own(unseen), model(unseen)) for own in (small, blind)]
    assert errors[0] < 0.7 * errors[1]
    small.compile("sgd", "mse")
    assert np.isfinite(small.train_on_batch(unseen, model(unseen)))
    assert prune_model(small, Recipe(sparsity=0.5)).sparsity == pytest.approx(0.5, abs=0.01)


@pytest.mark.slow
def test_a_reader_that_cannot_be_calibrated_is_only_cut():
    up = layers.Conv2DTranspose(2, 2, strides=2, name="up")
    model = sequential([6, 6, 3], layers.Conv2D(8, 1), layers.Conv2D(8, 3, activation="relu"), up)
    small, report = shrink_model(model, Recipe(shrink=0.5), IMAGES)
    assert report["up/kernel"].note == "not refitted: Conv2DTranspose cannot be calibrated"
    assert small.get_layer("up").kernel.shape == (2, 2, 2, 4)


def test_without_a_recipe_only_units_that_nothing_reads_go():
    model = network()
    with pytest.raises(PrunerError, match="no unit is dead"):
        shrink_model(model)
    weights = model.get_weights()
    weights[2][[3, 7, 40]] = 0
    weights[0][:, 5], weights[1][5] = 0, 2  # It still passes on its bias.
    model.set_weights(weights)

    small, report = shrink_model(model)

    assert widths(report) == {"a": 61}
    np.testing.assert_allclose(small(X), model(X), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("dtype", ["float32", "mixed_bfloat16"])
def test_a_wrong_cut_is_never_returned(monkeypatch, dtype):
    cut = KerasModel.cut

    def off_by_one(model, kept):
        return cut(model, {group: np.roll(units, 1) for group, units in kept.items()})

    monkeypatch.setattr(KerasModel, "cut", off_by_one)
    layers = [dense(n, f"d{n}", "relu", dtype=dtype) for n in (64, 32, 4)]
    with pytest.raises(PrunerError, match=r"differ by .* with the same units silenced"):
        shrink_model(sequential([16], *layers), Recipe(shrink=0.5))


def test_outputs_in_bfloat16_are_checked_too():
    expected = [np.ones((2, 3), tf.bfloat16.as_numpy_dtype)]
    assert cut_check._largest_relative_error([expected[0] + expected[0]], expected) == 1


@pytest.mark.slow
def test_half_precision_passes_the_check():
    stack = [dense(n, f"d{n}", "relu", dtype="mixed_bfloat16") for n in (256, 128, 64, 4)]
    small, _ = shrink_model(sequential([16], *stack), Recipe(shrink=0.5), X)
    assert small.layers[1].units == 64


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: prune_model(m, Recipe(shrink=0.5)), "pruner.shrink_model"),
        (lambda m: shrink_model(m, Recipe(sparsity=0.5)), "give the recipe a `shrink`"),
        (lambda m: shrink_model(m, Recipe(shrink=0.5, method="wanda"), X), "wanda cannot shrink"),
        (lambda m: shrink_model(m, Recipe(shrink=0.001)), "nothing can be cut.*rounds to no unit"),
        (lambda m: shrink_model(m, Recipe(rules=[{"match": "z", "shrink": 0.5}])), "no tensor"),
        (lambda m: shrink_model(m, Recipe(rules=[{"match": "a/bias", "shrink": 1}])), "a group"),
    ],
)
def test_refusals_say_what_would_work(call, message):
    with pytest.raises(PrunerError, match=message):
        call(network())


def test_bare_weights_and_saved_models_cannot_shrink(tmp_path):
    network().save_weights(tmp_path / "m.weights.h5")
    with pytest.raises(PrunerError, match=r"holds only weights.*shrink_model"):
        prune_checkpoint(tmp_path / "m.weights.h5", None, Recipe(shrink=0.5), dry_run=True)
    network().export(str(tmp_path / "saved"), verbose=False)
    with pytest.raises(PrunerError, match="Shrink the Keras model and export that"):
        prune_checkpoint(tmp_path / "saved", None, Recipe(shrink=0.5), dry_run=True)


@pytest.mark.slow
def test_the_command_writes_a_file_that_loads_without_pruner(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    network().save("model.keras")
    np.savez("x.npz", X)
    (tmp_path / "r.yaml").write_text(
        "input: model.keras\noutput: small.keras\nshrink: 0.5\ncalibration: {data: x.npz}"
    )

    def output_of(*flags):
        with pytest.raises(SystemExit, match="0"):
            main(["prune", "r.yaml", *flags])
        return [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]

    planned = output_of("--dry-run")
    assert "a 64 32 3" in planned
    assert any(line.startswith("c 4 4") and "whole:" in line for line in planned)
    assert not (tmp_path / "small.keras").exists()
    assert "63% fewer parameters" in output_of("--report", "page.html")[-1]
    assert "64×20 → 32×10" in (tmp_path / "page.html").read_text("utf-8")
    program = (
        "import sys; sys.modules['pruner'] = None; import keras, numpy\n"
        "print(keras.saving.load_model('small.keras')(numpy.load('x.npz')['arr_0']).numpy().tolist())"
    )
    outputs = json.loads(subprocess.check_output([sys.executable, "-c", program]))
    expected, _ = shrink_model(network(), Recipe(shrink=0.5), X)
    np.testing.assert_allclose(outputs, expected(X), rtol=1e-4, atol=1e-4)


def test_rounding_that_takes_much_more_than_was_asked_for_is_said():
    model = sequential([16], dense(3, "a", "relu"), dense(4, "b"))
    with pytest.warns(PruningWarning, match="a loses 33% of its units and not 25%"):
        shrink_model(model, Recipe(shrink=0.25))


def test_a_cut_that_leaves_most_of_the_model_whole_is_said():
    model = sequential([16], dense(8, "a", "relu"), dense(128, "b", "softmax"), dense(512, "c"))
    with pytest.warns(PruningWarning, match=r"shrink: 0.5 removes only 0\.\d% of the weights"):
        shrink_model(model, Recipe(shrink=0.5))
