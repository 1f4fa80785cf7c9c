import csv
import io
import json
import re
import tracemalloc
from collections import Counter

import keras
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import pruner
from pruner import PrunerError, PruningWarning
from pruner.cli import main
from pruner.data import load_samples
from pruner.data.runnable import InputSpec
from tests.pruner.data.files import jsonl, load, write
from tests.pruner.models.doubles import Function, joined, text_model


class Characters:
    """A tokenizer whose tokens are code points, so that samples show the exact text."""

    pad_token_id, truncation_side = 0, "right"

    def __call__(self, text, pair=None, **_):
        ids = [*map(ord, text if pair is None else f"{text}|{pair}")]
        return {"input_ids": ids, "attention_mask": [1] * len(ids)}


def model(label_names=("NEGATIVE", "POSITIVE")):
    names = {"input_ids": "input_ids"}
    return Function(None, "logits", InputSpec(names, (), Characters(), label_names=label_names))


def texts(samples):
    rows = (row for batch in samples.inputs for row in batch["input_ids"])
    return ["".join(map(chr, row[row > 0])) for row in rows]


def rows_of(samples):
    return dict(zip(texts(samples), joined(samples.labels).tolist(), strict=True))


ROWS = {"NA": 0, "007": 1, "good, é; bad": 1, 'two\n"quoted" lines': 0}
TABLE = [["text", "label"], *ROWS.items()]


def spreadsheet(rows=TABLE, **options):
    file = io.StringIO()
    csv.writer(file, **{"lineterminator": "\n", **options}).writerows(rows)
    return file.getvalue()


SAVED = {
    "clean.csv": spreadsheet(),
    "excel.CSV": "\ufeff" + spreadsheet(delimiter=";").replace("\n", "\r\n"),
    "mac.csv": spreadsheet().replace("\n", "\r"),
    "tabs.csv": spreadsheet(delimiter="\t"),
    "clean.tsv": spreadsheet(delimiter="\t"),
    "unicode.tsv": spreadsheet(delimiter="\t").encode("utf-16"),
    "quoted.csv": spreadsheet(delimiter=";", quoting=csv.QUOTE_ALL),
    "index.csv": spreadsheet([["", *TABLE[0]], *([n, *row] for n, row in enumerate(TABLE[1:]))]),
    "gaps.csv": spreadsheet([[], *TABLE[:2], [], ["", ""], ["  "], *TABLE[2:], ["", ""]]),
    "title.csv": spreadsheet([["Reviews", ""], ["", ""], *TABLE]),
    "hint.csv": "sep=;\n" + spreadsheet(delimiter=";"),
    "header.csv": spreadsheet([["Labels ", " TEXT", ""], *([y, x, ""] for x, y in TABLE[1:])]),
    "spaces.csv": spreadsheet([[f" {cell} " for cell in row] for row in TABLE]),
    "floats.csv": spreadsheet([TABLE[0], *([x, float(y)] for x, y in TABLE[1:])]),
    "truth.csv": spreadsheet([TABLE[0], *([x, ["FALSE", "TRUE"][y]] for x, y in TABLE[1:])]),
}


@pytest.mark.parametrize("name", SAVED)
def test_a_table_reads_the_same_however_it_was_saved(name):
    samples = load(write(name, SAVED[name]), model())
    assert rows_of(samples) == ROWS
    assert samples.labels[0].dtype == np.int64


def save(name, columns):
    rows = list(zip(*columns.values(), strict=True))
    if name.endswith(".parquet"):
        pq.write_table(pa.table(columns), name, row_group_size=300)
    elif name.endswith(".jsonl"):
        jsonl(*(dict(zip(columns, row, strict=True)) for row in rows))
    else:
        write(name, spreadsheet([list(columns), *rows]))
    return name


KINDS = ["d.csv", "d.parquet", "d.jsonl"]


@pytest.mark.parametrize("name", KINDS)
def test_columns_are_found_under_the_names_given(name):
    save(name, {"q": ["a", None, "b"], "text": ["x", "y", "z"], "stars": [0.5, 1.0, 2.0]})
    columns = {"text": "q", "text_pair": "text", "label": "stars"}
    assert rows_of(load(name, model(["score"]), columns=columns)) == {"a|x": 0.5, "b|z": 2}


@pytest.mark.parametrize("name", KINDS)
@pytest.mark.parametrize(
    ("columns", "key"),
    [(None, "{text: review}"), ({"text": "review", "label": "y"}, "{text: review, label: NAME}")],
)
def test_an_unclear_column_lists_them_all_and_shows_the_key(name, columns, key):
    save(name, {"id": ["a"], "review": ["a good film"], "stars": [1]})
    message = f"columns are 'id', 'review', 'stars'.*`columns: {re.escape(key)}`.*--column"
    with pytest.raises(PrunerError, match=message):
        load(name, model(), columns=columns)


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("d.csv", 'text\na, b\n"c;\nd"\n', ["a, b", "c;\nd"]),
        ("d.tsv", 'id\ttext\n1\t"a\n2\t"b" c\n', ['"a', '"b" c']),
        ("d.csv", "text\n" + "a" * 200_000, ["a" * 200_000]),
    ],
    ids=["one column", "tsv without quoting", "long cell"],
)
def test_unusual_cells_stay_whole(name, content, expected):
    assert texts(load(write(name, content), model())) == expected


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("d.csv", 'text,label\n"a\nb",1\nc, d,0\n', "line 4, has 3 cells, but the header has 2"),
        ("d.csv", 'text,label\na,1\n"b,0\nc,1\n', "line 3, has a quote"),
        ("d.csv", b"text,label\na,1\n\xe9,0\n", "line 3, is not UTF-8.*CSV UTF-8"),
        ("d.csv", "text,label\na,\nb,1\n", "line 2, has no label"),
        ("d.csv", "text,text\na,b\n", "has 2 columns named like 'text'"),
        ("d.csv", "review,kind\ngood,text\n", "has no column 'text'"),
        ("d.csv", "text,label\n", "is empty"),
        ("d.csv", "", "is empty"),
        ("d.parquet", "text,label\n", "is no readable Parquet file"),
    ],
)
def test_a_bad_table_is_refused_with_the_cause(name, content, message):
    with pytest.raises(PrunerError, match=message):
        load(write(name, content), model())


@pytest.mark.parametrize("key", ["labels", "Label", "LABELS"])
def test_labels_are_read_under_another_spelling(key):
    assert rows_of(load(jsonl({"text": "a", key: 1}), model())) == {"a": 1}
    np.savez("d.npz", x=np.ones((2, 3)), **{key: [0, 1]})
    assert joined(load("d.npz").labels).tolist() == [0, 1]


@pytest.mark.parametrize("key", ["label_id", "lable", "target", "Class", "y"])
def test_a_column_that_may_hold_the_labels_is_named(key):
    np.savez("d.npz", x=np.ones((2, 3)), **{key: [0, 1]})
    for name, runnable in ((jsonl({"text": "a", key: 1}), model()), ("d.npz", Function())):
        with pytest.warns(PruningWarning, match=f"without a label.*{{label: {key}}}"):
            assert load(name, runnable).labels is None
        assert load(name, runnable, columns={"label": key}).labels is not None


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        (["1", "0"], [1, 0]),
        (["1", "5"], [0, 4]),
        ([1, 5], [0, 4]),
        (["1", "2"], [0, 1]),
        ([1, 2], [1, 2]),
    ],
)
def test_numerals_are_all_names_or_all_indices(labels, expected):
    save("d.jsonl", {"text": ["a", "b"], "label": labels})
    assert joined(load("d.jsonl", model("12345")).labels).tolist() == expected


def test_the_reading_of_numerals_does_not_depend_on_the_batches():
    labels, x = np.array(["1"] * 40 + ["0"]), np.ones((41, 2))
    stars = Function(input_spec=InputSpec("x", label_names=tuple("12345")))
    found = load_samples((x, labels), stars, purpose="evaluation").labels
    assert joined(found).tolist() == [1] * 40 + [0]
    with pytest.raises(PrunerError, match="'0', which is no class name"):
        load_samples(iter([(x[:40], labels[:40]), (x, labels)]), stars, purpose="evaluation")
    with pytest.raises(PrunerError, match="line 3, has the label '5', which is no class index"):
        load(write("d.csv", "text,label\na,0\nb,5\n"), model("12345"))


def test_a_decimal_comma_is_read_unless_it_could_separate_thousands():
    assert rows_of(load(write("d.csv", "text;label\na;4,5\n"), model(["score"]))) == {"a": 4.5}
    with pytest.raises(PrunerError, match="has the label '4,500'"):
        load(write("d.csv", "text;label\na;4,500\n"), model(["score"]))


def test_the_same_whole_groups_are_chosen_from_any_kind_of_file():
    queries = np.random.default_rng(0).integers(100, size=1000).tolist()
    table = {"text": [str(q) for q in queries], "qid": queries}
    chosen = []
    for name in KINDS:
        samples = load(save(name, table), model(), samples=200, columns={"group": "qid"})
        chosen.append(Counter(texts(samples)))
        assert 180 < samples.count <= 200
        assert chosen[-1].items() <= Counter(table["text"]).items()
        pairs = set(zip(texts(samples), joined(samples.groups), strict=True))
        assert len(pairs) == len(chosen[-1]) == len(set(joined(samples.groups)))
    assert chosen[0] == chosen[1] == chosen[2]


def test_a_column_called_group_is_read_only_for_ranking():
    jsonl({"text": "a", "text_pair": "b", "group": "train"})
    assert load("d.jsonl", model()).groups is None
    assert load("d.jsonl", model(["score"])).groups is not None
    assert load_samples("d.jsonl", model(), purpose="evaluation", metric="ndcg").groups is not None


def test_arrays_have_groups_too():
    queries = np.arange(100) % 10
    np.savez("d.npz", queries[:, None], labels=queries, group=queries.astype(str))
    samples = load("d.npz", samples=35)
    assert sorted(Counter(joined(samples.inputs)[:, 0]).values()) == [10] * 3
    assert len(set(joined(samples.groups))) == 3


@pytest.mark.parametrize("name", [*KINDS, "d.txt"])
def test_ten_times_the_rows_need_the_same_memory(name):
    def peak(count):
        save(name, {"text": [f"{n} " + "film " * 100 for n in range(count)]})
        tracemalloc.start()
        try:
            assert load(name, model(), samples=32).count == 32
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(100) * 1.5 > peak(1000)


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(), (1,)])
def test_a_keras_model_that_takes_strings_is_compared_on_a_table(shape, capsys):
    words = keras.layers.TextVectorization(vocabulary=["good", "bad"], output_mode="multi_hot")
    dense = keras.layers.Dense(2, "softmax", use_bias=False)
    classifier = keras.Sequential([keras.Input(shape, dtype="string"), words, dense])
    dense.set_weights([np.array([[0, 0], [0, 1], [1, 0]])])
    classifier.save("m.keras")
    save("d.csv", {"review": ["good é", "bad", "so good", "good"], "liked": [1, 0, 1, 0]})

    columns = {"text": "review", "label": "liked"}
    assert pruner.compare(classifier, classifier, "d.csv", columns=columns).dense == 0.75
    command = "compare m.keras m.keras --data d.csv --column text=review --column label=liked"
    with pytest.raises(SystemExit):
        main([*command.split(), "--json"])
    assert json.loads(capsys.readouterr().out)["dense"] == 0.75


@pytest.mark.parametrize(("data", "message"), [("no.csv", "No such file"), ("d.xlsx", "as CSV")])
def test_a_wrong_data_file_is_refused_before_a_model_is_fetched(data, message, monkeypatch):
    monkeypatch.setattr("pruner.formats.safetensors.hub.download", pytest.fail)
    write("d.xlsx", "")
    with pytest.raises(PrunerError, match=message):
        pruner.compare("hf://org/name", "hf://org/name", data)
    recipe = pruner.Recipe(sparsity=0.5, calibration={"data": data})
    with pytest.raises(PrunerError, match=message):
        pruner.prune_checkpoint("hf://org/name", "out", recipe)


def test_columns_are_refused_where_there_are_none():
    with pytest.raises(PrunerError, match="has no columns"):
        load(write("d.txt", "a"), text_model(), columns={"text": "review"})


def labels_by_text(samples):
    texts = [chr(token) for token in joined(samples.inputs, "input_ids")[:, 0]]
    return dict(zip(texts, joined(samples.labels).tolist(), strict=True))


@pytest.mark.parametrize(
    "labels",
    [([1, 0, 1], [0, 0, 0], [0.0, 1.0, 0.0]), ([0, 2], [], [1]), ("['fear', 'joy']", [], "anger")],
    ids=["multi-hot", "indices", "names"],
)
def test_a_multi_label_model_takes_lists_of_classes(labels):
    emotions = model(("joy", "anger", "fear"))
    emotions.task = "binary logits"
    file = jsonl(*({"text": text, "labels": y} for text, y in zip("abc", labels, strict=True)))
    assert labels_by_text(load(file, emotions)) == {"a": [1, 0, 1], "b": [0, 0, 0], "c": [0, 1, 0]}


def test_all_lists_of_labels_are_read_in_one_way():
    both = model()
    both.task = "binary logits"
    samples = load_samples((["a", "b"], [[0, 1], [1]]), both, purpose="evaluation")
    assert labels_by_text(samples) == {"a": [1, 1], "b": [0, 1]}
    with pytest.raises(PrunerError, match="or every sample a 0 or 1 for each of the 2 classes"):
        load(jsonl({"text": "a", "label": [1, 0, 0]}), both)


@pytest.mark.parametrize(
    ("stored", "first"),
    [(["positive", "negative", "unused"], 1), (["no", "yes"], 0), (["negative", "other"], 0)],
)
def test_the_class_names_that_a_parquet_file_stores_say_what_its_indices_mean(stored, first):
    info = {"info": {"features": {"label": {"names": stored, "_type": "ClassLabel"}}}}
    table = pa.table(
        {"text": ["a", "b"], "label": [0, 1]}, metadata={"huggingface": json.dumps(info)}
    )
    pq.write_table(table, "d.parquet")
    assert labels_by_text(load("d.parquet", model())) == {"a": first, "b": 1 - first}


def test_stored_class_names_apply_to_lists_too():
    feature = {"feature": {"names": ["fear", "joy", "anger"], "_type": "ClassLabel"}}
    metadata = {"huggingface": json.dumps({"info": {"features": {"labels": feature}}})}
    table = pa.table({"text": ["a", "b"], "labels": [[0], [1, 2]]}, metadata=metadata)
    pq.write_table(table, "d.parquet")
    emotions = model(("joy", "anger", "fear"))
    emotions.task = "binary logits"
    assert labels_by_text(load("d.parquet", emotions)) == {"a": [0, 0, 1], "b": [1, 1, 0]}


@pytest.mark.parametrize("second", ["hypothesis", "question2", "passage"])
def test_an_unread_second_text_is_named(second):
    with pytest.warns(PruningWarning, match=f"without a text_pair. If '{second}' holds it"):
        load(jsonl({"first": "a", second: "b"}), model(), columns={"text": "first"})


def test_class_names_may_be_stored_as_bytes():
    np.savez("d.npz", input_ids=[[97], [98]], labels=np.array([b"positive", b"negative"]))
    assert labels_by_text(load("d.npz", model())) == {"a": 1, "b": 0}
