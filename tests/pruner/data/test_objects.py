import copy
import itertools
from dataclasses import replace

import keras
import numpy as np
import pytest
import tensorflow as tf
import torch
from torch.utils.data import DataLoader, TensorDataset

from pruner import PrunerError, PruningWarning
from pruner.data import hold_out, load_samples, objects, thinned
from pruner.data.runnable import InputSpec
from tests.pruner.models.doubles import Function, joined, text_model, token_rows, tokenizer

X = np.arange(320, dtype="float32").reshape(80, 4)
B = -X[:, :2]
Y = np.arange(80) % 3
Dataset = tf.data.Dataset
ONE = Function()
TWO = Function(input_spec=InputSpec(["z", "b"]))


class Pages(keras.utils.PyDataset):
    def __len__(self):
        return 8

    def __getitem__(self, index):
        return X[index * 10 :][:10], Y[index * 10 :][:10]


class EndlessPages(keras.utils.PyDataset):
    num_batches = None

    def __getitem__(self, index):
        return X


def loader(*arrays):
    return DataLoader(TensorDataset(*map(torch.from_numpy, arrays)), batch_size=9)


def calibration(data, model=ONE):
    return load_samples(data, model, purpose="calibration")


def evaluation(data, model=ONE):
    return load_samples(data, model, purpose="evaluation")


UNLABELLED = {
    "array": lambda: X,
    "tensor": lambda: tf.constant(X),
    "torch tensor": lambda: torch.tensor(X, requires_grad=True),
    "nested lists": X.tolist,
    "list of one": lambda: [X],
    "tuple of one": lambda: (X,),
    "dict": lambda: {"any name": X},
    "list of batches": lambda: np.split(X, 40),
    "two batches": lambda: np.split(X, 2),
    "tuple of batches": lambda: tuple(np.split(X, 8)),
    "uneven batches": lambda: np.split(X, [0, 3, 50]),
    "generator": lambda: (batch for batch in np.split(X, 5)),
    "dataset": lambda: Dataset.from_tensor_slices(X).batch(7),
    "filtered dataset": lambda: Dataset.from_tensor_slices(X).batch(7).filter(lambda _: True),
    "loader": lambda: loader(X),
}
LABELLED = {
    "pair": lambda: (X, Y),
    "with weights": lambda: (X, Y.tolist(), np.ones(80)),
    "dict with labels": lambda: {"x": X, "labels": Y},
    "list of pairs": lambda: list(zip(np.split(X, 4), np.split(Y, 4), strict=True)),
    "iterator of pairs": lambda: zip(np.split(X, 4), np.split(Y, 4), strict=True),
    "dataset of pairs": lambda: Dataset.from_tensor_slices((X, Y)).batch(64),
    "PyDataset": Pages,
    "loader of pairs": lambda: loader(X, Y),
}


@pytest.mark.parametrize("form", UNLABELLED | LABELLED)
def test_every_form_gives_all_samples_and_holds_out_the_same(form):
    samples = calibration((UNLABELLED | LABELLED)[form]())
    train, held = hold_out(samples)
    rows = [0, 9, 18, 26, 35, 44, 53, 61, 70, 79]

    assert (samples.count, train.count, held.count) == (80, 70, 10)
    np.testing.assert_array_equal(joined(samples.inputs), X)
    np.testing.assert_array_equal(joined(held.inputs), X[rows])
    np.testing.assert_array_equal(joined(train.inputs), np.delete(X, rows, 0))
    if form in LABELLED:
        np.testing.assert_array_equal(joined(held.labels), Y[rows])
    else:
        assert held.labels is None


@pytest.mark.parametrize(
    ("make", "labelled"),
    [
        (lambda: [X, B], False),
        (lambda: (X, B), False),
        (lambda: [X.tolist(), B.tolist()], False),
        (lambda: {"b": B, "z": X}, False),
        (lambda: [[X[:9], B[:9]], [X[9:], B[9:]]], False),
        (lambda: Dataset.from_tensor_slices(((X, B),)).batch(9), False),
        (lambda: ([X, B], Y), True),
        (lambda: ({"b": B, "z": X}, Y, Y), True),
        (lambda: Dataset.from_tensor_slices(((X, B), Y)).batch(9), True),
        (lambda: loader(X, B, Y), True),
    ],
)
def test_each_of_two_inputs_gets_its_own_array(make, labelled):
    samples = evaluation(make(), TWO)
    assert isinstance(samples.inputs[0], list)
    np.testing.assert_array_equal(joined(samples.inputs, 0), X)
    np.testing.assert_array_equal(joined(samples.inputs, 1), B)
    assert (samples.labels is not None) == labelled


def test_a_model_that_declares_no_inputs_shows_them_by_running():
    one = Function(lambda x: x.sum(1), input_spec=InputSpec())
    two = Function(lambda pair: np.hstack([pair[0][:, :1], pair[1]]), input_spec=InputSpec())

    np.testing.assert_array_equal(joined(calibration((X, Y), one).labels), Y)
    np.testing.assert_array_equal(joined(calibration(np.split(X, 2), one).inputs), X)
    np.testing.assert_array_equal(joined(calibration((X, B), two).inputs, 1), B)
    np.testing.assert_array_equal(joined(calibration(((X, B), Y), two).labels), Y)


def test_arrays_with_no_common_axis_stay_together():
    graphs = [{"nodes": X[: 5 + n], "edges": B[:3]} for n in range(9)]
    train, held = hold_out(calibration(iter(graphs), Function(input_spec=InputSpec())))
    assert [len(batch["nodes"]) for batch in train.inputs] == list(range(6, 14))
    assert [len(batch["nodes"]) for batch in held.inputs] == [5]


@pytest.mark.parametrize(
    "make",
    [
        lambda: itertools.repeat(X),
        lambda: Dataset.from_tensors(X).repeat().filter(lambda _: True),
        EndlessPages,
    ],
)
@pytest.mark.parametrize(("cap", "value"), [("_MAX_BATCHES", 5), ("_MAX_BYTES", 5 * X.nbytes)])
def test_an_endless_stream_is_taken_up_to_a_cap(monkeypatch, make, cap, value):
    monkeypatch.setattr(objects, cap, value)
    with pytest.warns(PruningWarning, match="only its first 5 batches"):
        assert calibration(make()).count == 400


def test_a_stream_of_known_length_has_no_cap(monkeypatch):
    monkeypatch.setattr(objects, "_MAX_BATCHES", 2)
    assert [calibration(data).count for data in (Pages(), loader(X), np.split(X, 8))] == [80] * 3


@pytest.mark.parametrize(
    ("data", "model", "message"),
    [
        (Dataset.from_tensors(X).repeat(), ONE, "never ends"),
        (Dataset.from_tensors(tf.sparse.from_dense(X)), ONE, "dense arrays"),
        (tf.ragged.constant([[1], [2, 3]]), ONE, "dense arrays"),
        ([[1, 2], [3]], ONE, "dense arrays"),
        (np.where(X == 319, np.nan, X), ONE, "holds NaN"),
        (X[:0], ONE, "is empty"),
        ([], ONE, "is empty"),
        (iter([]), ONE, "is empty"),
        (np.float32(3), ONE, "a single value"),
        (3, ONE, "found int"),
        ({"a": X, "b": X[:5]}, ONE, r"number of samples: \[5, 80\]"),
        ((X, Y[:5]), ONE, r"labels of shape \[5\] for 80 samples"),
        (X, TWO, r"inputs are \['z', 'b'\]"),
        ({"z": X, "c": B}, TWO, r"holds \['z', 'c'\]"),
        (["good"], Function(np.exp), r"no tokenizer.*np\.savez"),
        (["good", 3], text_model(), "item 1, is not a string"),
        (iter(["good"]), text_model(), "give a list"),
    ],
)
def test_bad_data_is_explained(data, model, message):
    with pytest.raises(PrunerError, match=f"the evaluation data.*{message}"):
        evaluation(data, model)


@pytest.mark.parametrize("labels", [Y[:5], [[1], [2, 3]], "train", tf.ragged.constant([[1], []])])
def test_calibration_leaves_out_labels_that_do_not_fit(labels):
    samples = calibration((X, labels))
    assert (samples.count, samples.labels) == (80, None)


def test_strings_go_through_the_tokenizer_or_to_a_model_that_takes_them():
    texts = ["a very good film", "bad"]
    samples = evaluation((texts, ["positive", 0]), text_model())
    assert token_rows(samples) == tokenizer()(texts[::-1])["input_ids"]
    assert joined(samples.labels).tolist() == [0, 1]
    assert joined(calibration(texts).inputs).tolist() == [text.encode() for text in texts]


def test_token_ids_get_a_mask_and_a_budget():
    ids = np.ones((6, 256), "int64")
    samples = calibration(ids, text_model(task="language"))
    assert [batch["attention_mask"].sum() for batch in samples.inputs] == [512] * 3


@pytest.mark.parametrize(("count", "held"), [(1, 0), (2, 1), (15, 1), (16, 2), (5000, 512)])
def test_an_eighth_is_held_out_within_limits(count, held):
    parts = hold_out(calibration(np.arange(count)[:, None]))
    assert [part.count for part in parts] == [count - held, held]
    assert [len(part.inputs) for part in parts] == [-(-part.count // 32) for part in parts]


def test_classes_that_take_turns_are_all_held_out():
    _, held = hold_out(calibration((np.zeros((800, 1)), np.arange(800) % 8)))
    assert set(joined(held.labels)) == set(range(8))


def test_thinning_keeps_the_first_and_the_last_and_outlives_its_source():
    samples = calibration((X, Y))
    few, all_of_them = thinned(samples, 3), thinned(samples, 1000)
    samples.close()
    np.testing.assert_array_equal(joined(few.inputs), X[[0, 40, 79]])
    np.testing.assert_array_equal(joined(all_of_them.labels), Y)


def test_samples_of_different_shapes_are_never_joined():
    batches = [np.ones((4, length)) for length in (3, 3, 5, 5)]
    shapes = [batch.shape for batch in thinned(calibration(iter(batches)), 8).inputs]
    assert shapes == [(4, 3), (4, 5)]


def test_huge_samples_get_smaller_batches():
    volumes = np.broadcast_to(np.float32(0), (3, 2**22))
    assert [len(batch) for batch in calibration(volumes).inputs] == [2, 1]


def test_batches_can_be_read_by_two_loops_at_once():
    inputs = calibration(X).inputs
    assert [(len(a), len(b)) for a in inputs for b in inputs][2::3] == [(32, 16)] * 2 + [(16, 16)]


IDS = np.array([[2, 5, 6, 3], [2, 7, 3, 0]])
TAGS = np.array([[1, 0, 1, 0], [1, 1, 0, 0]])


@pytest.mark.parametrize(
    "data",
    [
        (IDS, np.sign(IDS), TAGS),
        [(IDS, np.sign(IDS), TAGS)],
        {"input_ids": IDS, "attention_masks": np.sign(IDS), "label_ids": TAGS},
        {"input_ids": IDS, "input_mask": np.sign(IDS), "labels": TAGS},
    ],
)
def test_a_mask_is_found_in_a_tuple_and_under_berts_names(data):
    samples = evaluation(data, text_model())
    np.testing.assert_array_equal(joined(samples.inputs, "attention_mask"), np.sign(IDS))
    np.testing.assert_array_equal(joined(samples.labels), TAGS)


def test_tags_of_0_and_1_are_not_taken_for_a_mask():
    np.testing.assert_array_equal(joined(evaluation((IDS, TAGS), text_model()).labels), TAGS)


def test_an_answers_positions_are_its_labels():
    data = {"input_ids": IDS, "start_positions": [1, 1], "end_positions": [2, 1]}
    assert np.array(evaluation(data, text_model()).labels[0]).tolist() == [[1, 1], [2, 1]]


def test_a_text_that_begins_with_bos_gets_no_second_one():
    with_bos, model = copy.deepcopy(tokenizer()), text_model()
    with_bos.bos_token = "[CLS]"
    model.input_spec = replace(model.input_spec, tokenizer=with_bos)
    assert token_rows(evaluation(["[CLS] good [SEP]", "good"], model)) == [[2, 5, 3]] * 2
