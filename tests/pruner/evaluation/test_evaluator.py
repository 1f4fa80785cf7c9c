import json
import tracemalloc

import numpy as np
import pytest
import torch
from scipy.special import expit, softmax

from pruner import PrunerError
from pruner.data import load_samples
from pruner.data.runnable import InputSpec
from pruner.evaluation.evaluator import Evaluator
from pruner.reporting.comparison import WORST, Comparison
from tests.pruner.models.doubles import WORDS, Function, text_model, tokenizer

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(70, 5)).astype("float32")
VOLUMES = RANDOM.normal(size=(40, 2, 3, 4, 5)).astype("float32")
TEXTS = [" ".join(RANDOM.choice(WORDS[5:], RANDOM.integers(1, 30))) for _ in range(60)]
TABLE = RANDOM.normal(size=(len(WORDS), len(WORDS))).astype("float32")
Y = np.where(np.arange(70) % 7, X.argmax(1), 0)


def damaged(x):
    return x + np.roll(x, 1, -1) / 2


def evaluator(dense, data, metric=None, purpose="evaluation"):
    return Evaluator(dense, load_samples(data, dense, purpose=purpose), metric)


def compare(data, task="logits", metric=None, head=lambda x: x, purpose="evaluation"):
    pruned = Function(lambda x: head(damaged(x)))
    return evaluator(Function(head, task), data, metric, purpose).compare(pruned)


@pytest.mark.parametrize("task", ["logits", "probabilities", "other"])
@pytest.mark.parametrize("labels", [Y, Y[:, None], Y.astype("float32"), np.eye(5)[Y]])
def test_accuracy_of_classes(labels, task):
    dense, pruned = ((x.argmax(1) == Y).mean() for x in (X, damaged(X)))
    result = compare((X, labels), task)
    assert (result.samples, result.metric) == (70, "accuracy")
    assert (result.dense, result.pruned, result.drop) == (dense, pruned, (dense - pruned) / dense)


def test_smoothed_labels_are_classes_only_to_a_classifier():
    labels = np.eye(5)[Y] * 0.9 + 0.02
    assert compare((X, labels)) == compare((X, Y))
    assert compare((X, labels), "other").metric == "error"


@pytest.mark.parametrize(
    ("task", "head"),
    [
        ("logits", lambda x: x[:, :1]),
        ("other", lambda x: x[:, 0]),
        ("scores", lambda x: 0.5 + 0.6 * np.tanh(x[:, :1])),
        ("binary probabilities", lambda x: expit(x[:, :1])),
        ("binary logits", lambda x: x[:, :1]),
        ("scores", lambda x: x[:, :1]),
        ("other", lambda x: expit(x[:, :1])),
    ],
)
@pytest.mark.parametrize("shape", [(70,), (70, 1)])
def test_accuracy_of_a_single_output(task, head, shape):
    labels = X[:, 0] > 0.3
    result = compare((X, labels.reshape(shape)), task, head=head)
    expected = [((x[:, 0] > 0) == labels).mean() for x in (X, damaged(X))]
    assert [result.dense, result.pruned] == expected


def test_accuracy_of_several_labels_a_sample():
    result = compare((X, X > 0), "binary probabilities", head=expit)
    assert (result.dense, result.pruned) == (1, ((damaged(X) > 0) == (X > 0)).mean())


def test_accuracy_for_each_voxel_leaves_out_negative_labels():
    labels = np.where(VOLUMES[..., 0] > 1, -100, VOLUMES.argmax(-1))
    result = compare((VOLUMES, labels), "probabilities", head=lambda x: softmax(x, -1))
    assert result.pruned == (damaged(VOLUMES).argmax(-1) == labels)[labels >= 0].mean()


def test_without_labels_the_task_chooses_the_metric():
    old, new = X.astype(float), damaged(X).astype(float)
    cosine = torch.cosine_similarity(torch.tensor(old), torch.tensor(new)).mean().item()
    agreement = (old.argmax(1) == new.argmax(1)).mean()
    error = np.linalg.norm(new - old) / np.linalg.norm(old)
    for task, metric, figures in [
        ("logits", "agreement", (1, agreement, 1 - agreement)),
        ("embedding", "cosine", (1, cosine, 1 - cosine)),
        ("other", "error", (0, error, error)),
    ]:
        result = compare(X, task)
        assert result.metric == metric
        assert (result.dense, result.pruned, result.drop) == pytest.approx(figures)


@pytest.mark.parametrize("labels", [X[:, 0], np.arange(70)])
def test_regression_labels_fall_to_the_error(labels):
    result = compare((X, labels), "other", head=lambda x: x[:, :1])
    assert result == compare(X, "other", head=lambda x: x[:, :1])


def test_the_error_is_that_of_the_worst_output():
    dense, pruned = Function(lambda x: [1000 * x, x]), Function(lambda x: [1000 * x, x / 2])
    assert evaluator(dense, X).compare(pruned).drop == pytest.approx(0.5)


def test_perplexity_is_that_of_transformers():
    from transformers import GPT2Config, GPT2LMHeadModel

    def wrapped(model):
        def logits(inputs):
            return model(**{k: torch.tensor(inputs[k]) for k in ("input_ids", "attention_mask")})

        return text_model(lambda inputs: logits(inputs).logits.numpy(), "language")

    def perplexity(model):
        rows = [torch.tensor([ids]) for ids in tokenizer()(TEXTS)["input_ids"]]
        losses = [model(ids, labels=ids).loss.item() for ids in rows]
        return np.exp(np.average(losses, weights=[ids.numel() - 1 for ids in rows]))

    torch.manual_seed(0)
    config = GPT2Config(vocab_size=len(WORDS), n_embd=8, n_layer=1, n_head=2, initializer_range=0.5)
    models = [GPT2LMHeadModel(config).eval().requires_grad_(False) for _ in range(2)]

    result = evaluator(wrapped(models[0]), TEXTS).compare(wrapped(models[1]))

    dense, pruned = map(perplexity, models)
    assert result.metric == "perplexity"
    assert (result.dense, result.pruned) == pytest.approx((dense, pruned), rel=1e-5)
    assert result.drop == pytest.approx(pruned / dense - 1, abs=1e-5)

    batch = tokenizer()(TEXTS, padding=True, return_tensors="pt", return_token_type_ids=False)
    labels = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
    labels[:, :12] = -100  # A prompt, which some samples do not outlast.
    stock = models[0](**batch, labels=labels)
    shifted = labels.roll(-1, 1)
    hits = (stock.logits.argmax(-1) == shifted)[shifted >= 0]
    for given in (labels, shifted):
        data = {**batch, "labels": given}
        result = evaluator(wrapped(models[0]), data).compare(wrapped(models[1]))
        assert result.dense == pytest.approx(stock.loss.exp().item(), rel=1e-5)
        assert result.samples == (labels >= 0).any(1).sum() < len(TEXTS)
        accuracy = evaluator(wrapped(models[0]), data, "accuracy").compare(wrapped(models[1]))
        assert accuracy.dense == pytest.approx(hits.double().mean().item())


@pytest.mark.parametrize("task", ["logits", "probabilities"])
def test_perplexity_takes_next_tokens_as_labels(task):
    logits, labels = VOLUMES[:, 0, 0], VOLUMES[:, 1, 0].argmax(-1)
    head = (lambda x: softmax(x, -1)) if task == "probabilities" else (lambda x: x)
    loss = torch.nn.functional.cross_entropy(torch.tensor(logits).mT, torch.tensor(labels))
    assert compare((logits, labels), task, "perplexity", head).dense == pytest.approx(
        loss.exp().item(), 1e-5
    )


@pytest.mark.parametrize("metric", ["perplexity", "agreement", "cosine", "error"])
def test_padding_never_counts(metric):
    def spoilt(inputs):
        return np.where(inputs["attention_mask"][..., None], TABLE[inputs["input_ids"]], np.nan)

    dense = text_model(lambda inputs: TABLE[inputs["input_ids"]], "language")
    result = evaluator(dense, TEXTS, metric).compare(text_model(spoilt))
    assert result.drop == pytest.approx(0, abs=1e-6)


def test_a_function_gets_all_outputs_and_labels_at_once():
    def negative_median(outputs, labels):
        return -np.median(np.abs(outputs[:, 0] - labels))

    result = compare((X, X[:, 1]), metric=negative_median)

    dense, pruned = (negative_median(x, X[:, 1]) for x in (X, damaged(X)))
    assert result.metric == "negative_median"
    assert (result.dense, result.pruned) == pytest.approx((dense, pruned))
    assert result.drop == pytest.approx(pruned / dense - 1, abs=1e-6)


@pytest.mark.parametrize(
    ("data", "task", "metric", "message"),
    [
        (X, "logits", "accuracy", "accuracy does not fit: the data has no labels"),
        ((X, X), "other", "accuracy", "not classes"),
        ((X, Y), "logits", "perplexity", "needs a causal language model"),
        (X, "embedding", "agreement", "use cosine"),
        (X[:, :1], "other", "cosine", "single numbers"),
        ((X, Y), "logits", "spearman", "one score, or two classes"),
        ((X[:, :1], Y), "scores", "ndcg", "name its `group` column"),
        (X, "logits", "f1", "no labels"),
        (X, "logits", "cosin", "did you mean 'cosine'"),
        ((X, Y + 1), "logits", None, "classes are 0 to 4"),
        ((X, Y / 2), "logits", None, "whole numbers"),
        ((X, np.eye(6)[Y]), "logits", None, r"labels of shape \[32, 6\] and outputs of shape"),
    ],
)
def test_a_metric_that_does_not_fit_is_refused_after_one_batch(data, task, metric, message):
    dense = Function(task=task)
    with pytest.raises(PrunerError, match=message):
        evaluator(dense, data, metric)
    assert dense.runs == 1


def test_other_faults_are_explained():
    with pytest.raises(PrunerError, match="must return one number, not ndarray"):
        evaluator(Function(), X, lambda outputs, _: outputs)
    with pytest.raises(PrunerError, match="dense model's error is NaN"):
        evaluator(Function(lambda x: x * np.nan), X)
    with pytest.raises(PrunerError, match=r"\(32, 5\).*\(32, 1\)"):
        evaluator(Function(), X).compare(Function(lambda x: x[:, :1]))


def test_calibration_labels_are_used_only_if_they_fit():
    assert compare((X, Y), purpose="calibration").metric == "accuracy"
    assert compare((X, Y + 1), purpose="calibration").metric == "agreement"


@pytest.mark.parametrize("bad", [np.nan, np.inf])
@pytest.mark.parametrize(
    "metric", ["accuracy", "f1", "perplexity", "agreement", "cosine", "error", lambda *_: 1]
)
def test_one_broken_output_gives_the_worst_drop_in_valid_json(metric, bad):
    logits = VOLUMES[:, 0, 0]
    broken = Function(lambda x: np.where(x == logits.max(), bad, x))

    result = evaluator(Function(), (logits, logits.argmax(-1)), metric).compare(broken)

    assert json.loads(result.model_dump_json())["drop"] == WORST
    assert Comparison.model_validate_json(result.model_dump_json()) == result
    assert "NaN" in str(result)


def test_the_dense_model_runs_once_and_memory_does_not_grow():
    def peak(batches):
        dense = Function(lambda x: np.tile(x, 2000))
        tracemalloc.start()
        try:
            once = evaluator(dense, np.ones((32 * batches, 4), "float32"))
            assert [once.compare(Function(dense.function)).drop for _ in "ab"] == [
                0,
                0,
            ]
            assert dense.runs == batches
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(30) < 1.5 * peak(3)


def test_only_rows_with_a_label_are_counted():
    for labels, task, head in [
        (Y, "logits", lambda x: x),
        (np.eye(5)[Y], "logits", lambda x: x),
        (X[:, 0] > 0, "binary logits", lambda x: x[:, :1]),
        (X > 0, "binary probabilities", expit),
    ]:
        few = labels.astype(int)
        few[3:] = -1
        result = compare((X, few), task, head=head)
        assert (result.metric, result.samples) == ("accuracy", 3)
        assert result == compare((X[:3], labels[:3]), task, head=head)


@pytest.mark.parametrize("labels", [1 + (X[:, 0] > 0), 255 * (X[:, 0] > 0)])
def test_a_label_that_is_neither_yes_nor_no_is_refused(labels):
    with pytest.raises(PrunerError, match="must be 0 or 1"):
        compare((X, labels), "binary probabilities", head=lambda x: expit(x[:, :1]))


@pytest.mark.parametrize(
    ("task", "head"), [("binary logits", lambda x: x), ("binary probabilities", expit)]
)
def test_each_binary_output_is_its_own_decision(task, head):
    all_yes, all_no = (Function(lambda x, by=by: head(x + by), task) for by in (9, -9))
    result = evaluator(all_yes, X).compare(all_no)
    assert (result.metric, result.pruned) == ("agreement", 0)
    assert compare(X, task, head=head).pruned == ((X > 0) == (damaged(X) > 0)).mean()


@pytest.mark.parametrize("task", ["logits", "binary logits"])
def test_the_last_axis_may_vary_between_batches(task):
    batches = [X[:30, :3], X[30:]]
    decide = (lambda x: x.argmax(1)) if task == "logits" else (lambda x: (x > 0).ravel())
    same = np.concatenate([decide(x) == decide(damaged(x)) for x in batches])
    assert compare(iter(batches), task).pruned == same.mean()


def test_inputs_are_matched_by_name_or_as_the_only_one():
    def taking(*names, function=None):
        return Function(function, input_spec=InputSpec({name: name for name in names}))

    assert evaluator(Function(), X).compare(taking("a", function=lambda x: x["a"])).drop == 0
    listed = Function(lambda x: x[0] - x[1], input_spec=InputSpec(["b", "a"]))
    once = evaluator(listed, [X, 3 * X])
    assert once.compare(taking("a", "b", function=lambda x: x["b"] - x["a"])).drop == 0
    with pytest.raises(PrunerError, match=r"\['b', 'a'\], and the second \['c', 'd'\]"):
        once.compare(taking("c", "d"))
