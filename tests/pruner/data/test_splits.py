from contextlib import ExitStack

import keras
import numpy as np
import pytest

from pruner import PrunerError, PruningWarning, Recipe, prune_model
from pruner.data.splits import load_splits
from pruner.recipes.data import DataFile
from tests.pruner.data.files import write
from tests.pruner.models.doubles import Function, joined, text_model, token_rows

X = np.arange(200.0)[:, None] / 7


@pytest.fixture
def split():
    def load(calibration, evaluation, model=None, needs_test=True):
        options = {"needs_validation": False, "needs_test": needs_test}
        return load_splits(calibration, evaluation, model or Function(), stack, **options)

    with ExitStack() as stack:
        yield load


@pytest.mark.parametrize(
    ("calibration", "evaluation", "train", "test"),
    [
        (X[:100], X[100:], X[:100], X[100:]),
        (X[:120], X[100:][::-1].astype("float32"), X[:100], X[100:][::-1]),
        (X, X[:150], X[150:], X[:150]),
        (X[:50], X, X[:50], X[50:]),
        (X[:60], X[10:], X[:60], X[60:]),
    ],
    ids=["apart", "some shared", "test in train", "train in test", "train mostly in test"],
)
def test_shared_samples_are_left_out_of_one_side(split, calibration, evaluation, train, test):
    splits = split(calibration, (evaluation, np.zeros(len(evaluation))))
    np.testing.assert_allclose(joined(splits.train.inputs), train, rtol=1e-6)
    np.testing.assert_allclose(joined(splits.test.inputs), test, rtol=1e-6)
    assert len(splits.remarks) == (len(calibration) + len(evaluation) > 200)
    assert not splits.warnings


def test_copies_of_held_out_samples_are_not_fitted(split):
    splits = split(np.tile(X, (10, 1)), None)
    assert (splits.train.count, splits.test.count) == (1750, 250)
    assert not np.isin(joined(splits.train.inputs), joined(splits.test.inputs)).any()


def test_a_group_with_a_shared_row_is_left_out_whole(split):
    splits = split({"x": X[:100], "group": np.arange(100) // 10}, X[99:])
    np.testing.assert_array_equal(joined(splits.train.inputs), X[:90])


def test_texts_are_shared_whatever_their_padding_and_length(split):
    write("a.txt", "good film\nvery good a bad film film\nbad\nbad a\né")
    write("b.csv", "text,label\nvery good a bad film film,0\ngood film,1\na,1")
    splits = split(DataFile(data="a.txt", length=5), "b.csv", text_model())
    assert (splits.train.count, splits.test.count) == (3, 3)


def test_windows_of_running_text_are_shared_if_they_overlap(split):
    words = np.random.default_rng(0).choice(["good", "bad", "film", "a", "very"], 3000)
    write("a.txt", " ".join(words[:2000])), write("b.txt", " ".join(words[1537:]))
    splits = split("a.txt", "b.txt", text_model(task="language"))
    assert [len(token_rows(part)) for part in (splits.train, splits.test)] == [6, 5]


def test_with_no_sample_held_out_there_is_no_figure_and_a_goal_is_an_error():
    x = np.random.default_rng(0).normal(size=(64, 8))
    model = keras.Sequential([keras.Input([8]), keras.layers.Dense(4)])
    with pytest.raises(PrunerError, match="no sample is held out and the goal cannot be checked"):
        prune_model(model, Recipe(sparsity=0.1, goal={"max_drop": "99%"}), x, (x.copy(), x[:, :4]))
    with pytest.warns(PruningWarning, match="quality was not measured"):
        assert prune_model(model, Recipe(sparsity=0.1), x, x[::-1]).comparison is None


@pytest.mark.parametrize("padding", [(0, 6), (6, 0)])
def test_zero_padding_to_another_length_does_not_hide_shared_samples(split, padding):
    tokens = np.random.default_rng(0).integers(1, 400, (64, 10))
    with pytest.raises(PrunerError, match="no sample is held out"):
        split(tokens, np.pad(tokens, [(0, 0), padding]))
