import json
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

from pruner import PrunerError
from pruner.data import hold_out, load_samples
from pruner.data.runnable import InputSpec
from tests.pruner.data.files import jsonl, load, write
from tests.pruner.models.doubles import Function, joined, text_model, token_rows, tokenizer

X = np.arange(400, dtype="float32").reshape(100, 4)
Y = np.arange(100) % 3
LINES = ["a very good film", "bad", "é film"]


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
@pytest.mark.parametrize("stored", [X, np.asfortranarray(X), X.astype(">f4")])
def test_an_npz_is_read_whole_or_evenly_spaced(save, stored):
    save("d.npz", stored, labels=Y)
    for samples in (
        load("d.npz"),
        load_samples(np.load("d.npz"), Function(), purpose="evaluation"),
    ):
        np.testing.assert_array_equal(joined(samples.inputs), X)
        np.testing.assert_array_equal(joined(samples.labels), Y)
    few = load("d.npz", samples=2)
    np.testing.assert_array_equal(joined(few.inputs), X[[0, 99]])


def test_arrays_go_to_the_inputs_of_their_names():
    np.savez("d.npz", a=X[:, :1], z=X, labels=Y, label=Y[:3], unused=Y[:3])
    samples = load("d.npz", Function(input_spec=InputSpec(["z", "a"])))
    assert [array.shape for array in samples.inputs[0]] == [(32, 4), (32, 1)]
    np.testing.assert_array_equal(joined(samples.labels), Y)
    np.savez("d.npz", a=X[:, :1], z=X, labels=Y)
    assert set(load("d.npz", Function(input_spec=InputSpec())).inputs[0]) == {"a", "z"}


def test_ten_times_the_npz_needs_the_same_memory():
    def peak(count):
        np.savez_compressed("d.npz", np.zeros((count, 8192), "float32"))
        tracemalloc.start()
        try:
            hold_out(load("d.npz"))
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(1280) < 1.5 * peak(128)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda path: path.unlink(), "cannot be read"),
        (lambda path: path.write_text("1,2,3"), r"no \.npz file"),
        (lambda path: path.write_bytes(path.read_bytes()[:-40]), r"no \.npz file"),
        (lambda path: path.write_bytes(path.read_bytes().replace(b"\x80?", b"\x81?")), "CRC"),
        (lambda path: np.savez(path, np.array([{}], object)), r"no \.npz file"),
        (lambda path: np.savez(path, a=X, y=X), "no labels except"),
        (lambda path: np.savez(path), "is empty"),
    ],
)
def test_a_bad_npz_is_named(spoil, message):
    np.savez("d.npz", X)
    spoil(Path("d.npz"))
    with pytest.raises(PrunerError, match=f"evaluation data d.npz.*{message}"):
        load("d.npz")


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("d.txt", "\n".join(LINES)),
        ("D.TXT", "\ufeff" + "\r\n".join(LINES) + "\r\n"),
        ("d.txt", "\n \n" + " \r\r".join(LINES)),
        ("d.JSONL", "\ufeff" + "\r\n\r\n".join(json.dumps({"text": t, "id": 1}) for t in LINES)),
    ],
)
def test_sentences_are_tokenised_and_sorted_however_they_were_saved(name, text):
    samples = load(write(name, text), text_model())
    assert token_rows(samples) == sorted(tokenizer()(LINES)["input_ids"], key=len)
    assert samples.labels is None


def test_pairs_are_padded_as_the_tokenizer_would_and_keep_their_labels():
    records = [
        {"text": "a very good film", "text_pair": "good", "label": "Positive"},
        {"text": "bad", "text_pair": "a film", "label": 0},
    ]
    samples = load(jsonl(*records), text_model())
    expected = tokenizer()(["bad", "a very good film"], ["a film", "good"], padding=True)
    assert {key: ids.tolist() for key, ids in samples.inputs[0].items()} == dict(expected)
    assert joined(samples.labels).tolist() == [0, 1]


def test_calibration_takes_1024_sentences_and_evaluation_all_within_a_token_budget():
    write("d.txt", "\n".join("good " * (1 + n % 40) for n in range(1100)))
    calibration = load("d.txt", text_model(), "calibration")
    assert (calibration.count, load("d.txt", text_model()).count) == (1024, 1100)
    for part in (calibration, *hold_out(calibration)):
        sizes = [batch["input_ids"].size for batch in part.inputs]
        assert 1900 < min(sizes[:-1]) <= max(sizes) <= 2048
        assert all(batch["attention_mask"][:, -1].any() for batch in part.inputs)


@pytest.mark.parametrize(("length", "most_tokens"), [(4, 512), (None, 4), (9, 4)])
def test_long_sentences_are_cut(length, most_tokens):
    samples = load(write("d.txt", LINES[0]), text_model(most_tokens=most_tokens), length=length)
    assert token_rows(samples) == [tokenizer()("a very")["input_ids"]]


def test_running_text_is_cut_into_evenly_spaced_windows():
    text = "\n".join(np.random.default_rng(0).choice([*LINES, ""], 12_000))
    start, *ids, _ = tokenizer()(text)["input_ids"]
    model = text_model(task="language")
    write("d.txt", "\ufeff" + text.replace("\n", "\r\n"))

    last = len(ids) // 9 - 1
    windows = [[start, *ids[9 * n : 9 * n + 9]] for n in (0, round(last / 2), last)]
    assert token_rows(load("d.txt", model, samples=3, length=10)) == windows
    assert [batch["input_ids"].shape for batch in load("d.txt", model).inputs] == [(2, 256)] * 32
    assert token_rows(load(write("d.txt", "a film"), model)) == [[start, 8, 7]]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b'{"text": "a"', "is not JSON"),
        (b'["a"]', "is not a JSON object"),
        (b'{"sentence": "a"}', "has no column 'text'; its columns are 'sentence'"),
        (b'{"text": 3}', "has a text that is not a string"),
        (b'{"text": "\xe9"}', "is not UTF-8"),
        (b'{"text": "\\ud83d", "label": 1}', "is text that the tokenizer cannot encode"),
        (b'{"text": "a"}', "has no label"),
        (b'{"text": "a", "label": 2}', "has the label 2; give an index below 2"),
        (b'{"text": "a", "label": NaN}', "has the label nan"),
        (b'{"text": "a", "label": "great"}', "has the label 'great'.*'NEGATIVE', 'POSITIVE'"),
    ],
)
def test_a_bad_line_is_named(line, message):
    write("d.jsonl", b'{"text": "good", "label": 1}\n\n' + line)
    with pytest.raises(PrunerError, match=f"d.jsonl, line 3, {message}"):
        load("d.jsonl", text_model())


def test_labels_that_are_not_needed_may_be_anything():
    jsonl({"text": "good", "label": "five stars"})
    assert load("d.jsonl", text_model(), "calibration").labels is None
    assert load("d.jsonl", text_model(task="embedding")).labels is None


def test_a_regression_keeps_its_targets():
    samples = load(jsonl({"text": "good", "label": 4.5}), text_model(label_names=("LABEL_0",)))
    assert joined(samples.labels).tolist() == [4.5]


@pytest.mark.parametrize(
    ("path", "model", "message"),
    [
        ("d.txt", lambda: Function(np.sqrt), r"no tokenizer.*np\.savez"),
        ("d.csv", lambda: Function(np.sqrt), r"is a table.*no tokenizer.*np\.savez"),
        (".", Function, r"no image processor.*np\.savez"),
        ("d.xlsx", text_model, r"end in \.npz, \.txt, \.jsonl, \.csv.*as CSV"),
        ("d.txt", text_model, "is empty"),
        ("d.txt", lambda: text_model(task="language"), "is empty"),
        ("nowhere", text_model, "cannot be read: No such file"),
    ],
)
def test_data_of_the_wrong_kind_says_what_to_give(path, model, message):
    write("d.txt", "\n \n"), write("d.xlsx", "a"), write("d.csv", "a,b\n1,2")
    with pytest.raises(PrunerError, match=message):
        load(path, model())
