"""A goal is met only on a figure that means something, and only if nothing else is ruined."""

import numpy as np
import pytest

from pruner import PrunerError
from pruner.data import Samples, load_samples
from pruner.data.batches import Batch, in_batches_of
from pruner.evaluation.evaluator import Evaluator
from pruner.recipes.goals import Goal
from pruner.workflows.verdict import check_goal
from tests.pruner.models.doubles import WORDS, Function, text_model

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(600, 5)).astype("float32")
Y = X.argmax(1)
GOAL = Goal(max_drop=0.01)


def evaluator(dense, labels=None, metric=None, groups=None):
    samples = Samples(in_batches_of(64, [Batch(X, labels, groups)]), "evaluation")
    return Evaluator(dense, samples, metric)


@pytest.mark.parametrize("metric", ["accuracy", "f1"])
@pytest.mark.parametrize("labels", [(Y + 1) % 5, *(np.roll(Y, n) for n in range(1, 7)), 0 * Y])
def test_wrong_labels_forbid_a_limit_on_the_drop(labels, metric):
    dense = Function(task="logits")
    once = evaluator(dense, labels, metric)
    with pytest.raises(PrunerError, match=f"dense model's {metric} is only .* fits: .*agreement"):
        once.check_evidence(GOAL)
    once.check_evidence(Goal(speedup=2))
    assert "is only" in once.warnings(once.compare(dense))[0]


@pytest.mark.parametrize("metric", ["ndcg", "spearman"])
def test_a_ranking_must_beat_a_random_one(metric):
    dense, groups = Function(lambda x: x[:, 0], "scores"), np.arange(600) // 6
    evaluator(dense, X[:, 0] + X[:, 1] > 1, metric, groups).check_evidence(GOAL)
    for column in range(1, 5):
        with pytest.raises(PrunerError, match="where guessing gives"):
            evaluator(dense, X[:, column] > 1, metric, groups).check_evidence(GOAL)


def test_accuracy_below_the_commonest_label_names_the_metrics_that_fit():
    reranker, labels = Function(lambda x: x[:, :1], "scores"), X[:, 0] > 1
    with pytest.raises(PrunerError, match=rf"label gives {1 - labels.mean():.1%}.*f1, spearman"):
        evaluator(reranker, labels).check_evidence(GOAL)
    for metric in ("f1", "spearman"):
        evaluator(reranker, labels, metric).check_evidence(GOAL)


def test_a_weak_model_that_clearly_beats_guessing_may_have_a_goal():
    labels = np.where(np.arange(600) % 6, np.roll(Y, 1), Y)
    evaluator(Function(task="logits"), labels).check_evidence(GOAL)


@pytest.mark.parametrize("labels", [None, X > 2.5])
def test_a_model_that_always_says_no_misses_the_goal_however_rare_yes_is(labels):
    once = evaluator(Function(lambda x: x - 2.5, "binary logits"), labels)
    result = once.compare(Function(lambda x: x - 99))
    assert result.drop < 0.01
    with pytest.raises(PrunerError, match=r"100\.0% in \w+ on the rarer classes"):
        check_goal(GOAL, result)
    check_goal(GOAL, once.compare(Function(lambda x: 2 * (x - 2.5))))


def test_agreement_with_one_constant_class_is_backed_by_the_error():
    once = evaluator(Function(lambda x: x + 9 * np.eye(5)[0], "logits"))
    result = once.compare(Function(lambda x: 0 * x + np.eye(5)[0]))
    assert result.drop == 0
    assert result.worst_drop > 0.5


def test_a_language_model_that_only_guesses_is_backed_by_agreement():
    table = RANDOM.normal(size=(len(WORDS), len(WORDS))).astype("float32")
    texts = [" ".join(RANDOM.choice(WORDS[5:], 20)) for _ in range(20)]
    dense = text_model(lambda inputs: table[inputs["input_ids"]], "language")
    once = Evaluator(dense, load_samples(texts, dense, purpose="evaluation"))
    result = once.compare(text_model(lambda inputs: -1e-3 * table[inputs["input_ids"]]))
    assert (result.drop < 0, result.worst_drop) == (True, 1)
    assert any("where guessing gives 11" in warning for warning in once.warnings(result))


def test_another_output_fails_a_goal_once_it_is_ruined():
    once = evaluator(Function(lambda x: [x, x], "logits"), Y)
    check_goal(GOAL, once.compare(Function(lambda x: [x, 1.05 * x])))
    for factor, message in [(0.5, r"relative error of 0\.5 in output 2"), (np.nan, "NaN")]:
        with pytest.raises(PrunerError, match=message):
            check_goal(GOAL, once.compare(Function(lambda x, by=factor: [x, by * x])))


def test_another_output_with_labels_counts_in_full():
    once = evaluator(Function(lambda x: [x, -x], "logits"), (Y, X.argmin(1)))
    result = once.compare(Function(lambda x: [x, np.where(x[:, :1] > 2, x, -x)]))
    assert (result.drop, result.worst_drop) == (0, pytest.approx((X[:, 0] > 2).mean()))
