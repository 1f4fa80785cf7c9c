import errno
import tracemalloc
import warnings

import keras
import numpy as np
import pytest
import tensorflow as tf

from pruner import PrunerError, PruningWarning, Recipe, prune_model
from pruner.data import disk_list
from pruner.methods.calibration import solver
from pruner.methods.edits import Edits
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
WANDA = Recipe(sparsity=0.5, block=(2, 2), method="wanda")
Dataset = tf.data.Dataset


def test_every_form_of_the_same_data_gives_the_same_weights():
    forms = [X, X.astype("float64"), tf.constant(X), Dataset.from_tensor_slices((X, X)).batch(32)]
    forms += [(X, X[:, 0]), np.split(X, 40), iter(np.split(X, [32, 64]))]
    results = []
    for data in forms:
        model = sequential([16], dense(8, "a"))
        prune_model(model, HALF, data)
        results.append(weight_bytes(model))
    assert results == results[:1] * len(forms)


def test_an_eighth_is_held_out_unless_evaluation_is_given():
    held = np.linspace(0, 79, 10).round().astype(int)
    split, whole, rest = mlp(), mlp(), mlp()
    report = prune_model(split, HALF, X)
    prune_model(whole, HALF, X, X[held] + 1)
    prune_model(rest, HALF, np.delete(X, held, axis=0), X[held])
    assert weight_bytes(split) == weight_bytes(rest) != weight_bytes(whole)
    error = relative_error(split(X[held]), mlp()(X[held]))
    assert report.comparison.drop == pytest.approx(error, rel=1e-3)


@pytest.mark.parametrize(
    "mislead",
    [lambda x: x + 1000, lambda x: -np.abs(x), lambda x: x * (np.arange(16) < 2) + 300],
)
def test_a_refit_that_is_worse_on_unfitted_samples_gives_way_to_masking(mislead):
    model, masked = mlp(), mlp()
    prune_model(masked, HALF)
    with pytest.warns(PruningWarning, match="worse than plain masking"):
        report = prune_model(model, HALF, mislead(100 * X), X)
    assert weight_bytes(model) == weight_bytes(masked)
    assert report.comparison.drop == pytest.approx(relative_error(model(X), mlp()(X)), rel=1e-3)


def test_masking_that_wins_by_one_sample_in_four_does_not_replace_the_refit():
    def classifier():
        return sequential([16], dense(32, "a", "relu"), dense(6, "b", "softmax"))

    fitted, unseen = np.split(correlated(2080, 16), [80])
    refitted, masked, model = classifier(), classifier(), classifier()
    prune_model(refitted, HALF, fitted, unseen)
    prune_model(masked, HALF)
    refit_agrees, mask_agrees = (
        np.argmax(pruned(unseen), 1) == np.argmax(model(unseen), 1) for pruned in (refitted, masked)
    )
    assert refit_agrees.mean() > mask_agrees.mean()
    unlucky = [*unseen[mask_agrees & ~refit_agrees][:1], *unseen[mask_agrees & refit_agrees][:3]]

    with pytest.warns(PruningWarning):
        report = prune_model(model, HALF, fitted, np.array(unlucky))

    assert report.comparison.drop == 0.25
    assert weight_bytes(model) == weight_bytes(refitted)


@pytest.mark.parametrize(
    ("shape", "warns"),
    [((3, 64, 64, 3), True), ((128, 64, 64, 3), False), ((3, 28, 28, 3), False)],
)
def test_a_run_warns_of_few_photographs_but_not_of_few_small_images(shape, warns, recwarn):
    model = sequential(shape[1:], keras.layers.Conv2D(4, 3, 4))
    images = np.random.default_rng(0).random(shape, "float32")
    prune_model(model, Recipe(sparsity=0.5), images, 1 - images[:3])
    assert any("only 3 images to fit on" in str(found.message) for found in recwarn) == warns


def test_a_fit_on_half_enough_photographs_makes_up_for_half_of_the_earlier_error():
    """The second layer has zeros to lose, so its own pruning gives it no reason to change."""
    images = correlated(72, 64, 64, 3)

    def change(calibration):
        first, second = (keras.layers.Conv2D(8, 1, 2, name=name) for name in ("first", "second"))
        model = sequential([64, 64, 3], first, second)
        second.kernel.assign(second.kernel * (np.arange(8) % 2))
        before = second.kernel.numpy()
        with warnings.catch_warnings(action="ignore"):
            prune_model(model, Recipe(sparsity=0.5), calibration, images[64:])
        return np.linalg.norm(second.kernel.numpy() - before)

    in_full = change(np.concatenate([images[:64]] * 2))
    assert in_full > 0.1
    assert change(images[:64]) == pytest.approx(in_full / 2, rel=0.2)


def test_a_dict_of_batches_that_vary_in_length_is_read_once():
    tokens = keras.Input([None], dtype="int32")
    embedded = keras.layers.Embedding(10, 8, mask_zero=True)(tokens)
    model = keras.Model({"tokens": tokens}, dense(4, "b")(dense(8, "a")(embedded)))
    batches = ({"tokens": np.arange(2 * n).reshape(2, n)} for n in (3, 5, 4))
    signature = {"tokens": tf.TensorSpec([2, None], "int32")}

    report = prune_model(
        model, HALF, Dataset.from_generator(lambda: batches, None, None, None, signature)
    )

    assert 0 < report["b/kernel"].error < 1


def test_ten_times_the_data_needs_the_same_memory():
    def peak(batches):
        model = sequential([500, 16], dense(24, "a"), dense(8, "b"))
        data = Dataset.from_tensors(correlated(32, 500, 16)).repeat(batches)
        tracemalloc.start()
        try:
            prune_model(model, WANDA, data)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(30) < 1.5 * peak(3)


@pytest.mark.parametrize("policy", ["float16", "bfloat16", "mixed_bfloat16", "float64"])
def test_other_precisions_do_as_well_as_float32(policy):
    errors = []
    for dtype in ("float32", policy):
        model = mlp(dtype=dtype)
        model.set_weights(mlp().get_weights())
        assert prune_model(model, HALF, X * 30).sparsity == 0.5
        errors.append(relative_error(model(X * 30), mlp()(X * 30)))
    assert errors[1] == pytest.approx(errors[0], rel=0.25)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (X[:, :15], r"cannot run on calibration batches of float32\[\d+, 15\]: .*16"),
        (Dataset.from_tensor_slices(X), r"batches of float32\[16\]"),
        (Dataset.from_tensors(X).repeat(), "never ends"),
        (Dataset.from_tensors(tf.sparse.from_dense(X)), "dense arrays"),
        (np.where(np.arange(80)[:, None] == 79, np.nan, X), "holds NaN"),
        (X * 1e25, "input of a/kernel overflows"),
        (X[:0], "is empty"),
        ({"a": X, "b": X[:5]}, r"number of samples: \[5, 80\]"),
        ("missing.npz", "missing.npz cannot be read"),
        (3, "such as a tf.data.Dataset; found int"),
    ],
)
def test_bad_data_is_explained_and_changes_nothing(data, message):
    model = mlp()
    before = weight_bytes(model)
    with pytest.raises(PrunerError, match=message):
        prune_model(model, HALF, data)
    assert weight_bytes(model) == before


def test_data_on_which_the_model_fails_is_explained():
    model = sequential([3], keras.layers.Embedding(10, 8), dense(8, "a"))
    with pytest.raises(PrunerError, match=r"fails on the calibration data: .*not in \[0, 10\)"):
        prune_model(model, HALF, np.full((4, 3), 10))


def test_a_weight_with_nan_is_named():
    model = mlp()
    model.weights[2].assign(model.weights[2] * np.nan)
    with pytest.raises(PrunerError, match="b/kernel holds NaN"):
        prune_model(model, HALF, X)


def test_a_full_disk_is_explained(monkeypatch):
    def dump(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(disk_list.pickle, "dump", dump)
    with pytest.raises(PrunerError, match=r"No space left.*TMPDIR"):
        prune_model(mlp(), HALF, X)


@pytest.mark.parametrize(("owner", "step"), [(solver.LeastSquares, "refit"), (Edits, "updated")])
def test_an_interrupt_after_the_first_layer_leaves_the_model_as_it_was(monkeypatch, owner, step):
    model, steps = mlp(), [getattr(owner, step)]
    before = weight_bytes(model)

    def interrupted(*args):
        if not steps:
            raise KeyboardInterrupt
        return steps.pop()(*args)

    monkeypatch.setattr(owner, step, interrupted)
    with pytest.raises(KeyboardInterrupt):
        prune_model(model, HALF, X)
    assert weight_bytes(model) == before


def test_a_terminal_shows_progress_and_a_pipe_does_not(monkeypatch, capsys):
    prune_model(mlp(), WANDA, X)
    assert capsys.readouterr() == ("", "")
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    prune_model(mlp(), WANDA, X)
    assert "Calibrating" in capsys.readouterr().err
