"""F1, nDCG, Spearman's correlation and the drop's interval, against scikit-learn and SciPy."""

import numpy as np
import pytest
from scipy import stats
from sklearn.metrics import f1_score, ndcg_score

from pruner import PrunerError
from pruner.data import Samples
from pruner.data.batches import Batch, in_batches_of
from pruner.evaluation.evaluator import Evaluator
from pruner.reporting.comparison import WORST
from tests.pruner.models.doubles import Function


def compare(dense, pruned, task, labels=None, groups=None, metric=None):
    """Compare two models that look up these outputs."""
    batches = in_batches_of(32, [Batch(np.arange(len(dense)), labels, groups)])
    evaluator = Evaluator(Function(dense.__getitem__, task), Samples(batches, "evaluation"), metric)
    return evaluator.compare(Function(pruned.__getitem__))


def outputs(seed, *shape):
    """Return a generator, and two models' outputs, which are rounded so that some are tied."""
    random = np.random.default_rng(seed)
    dense = random.normal(size=shape)
    return random, dense.round(1), (dense + random.normal(size=shape) / 2).round(1)


@pytest.mark.parametrize("shape", [(90, 1), (90, 3), (50, 60), (40, 6, 4)])
def test_f1_of_classes(shape):
    random, dense, pruned = outputs(0, *shape)

    def decide(x):
        return x.argmax(-1) if shape[-1] > 1 else (x[:, 0] > 0).astype(int)

    labels = np.where(
        random.random(shape[:-1]) < 0.2, -1, decide(dense + random.normal(size=shape))
    )
    result = compare(dense, pruned, "logits", labels, metric="f1")
    expected = [
        f1_score(labels[labels >= 0], decide(x)[labels >= 0], average="macro")
        for x in (dense, pruned)
    ]
    assert [result.dense, result.pruned] == pytest.approx(expected)


def test_f1_of_several_labels():
    random, dense, pruned = outputs(1, 90, 5)
    dense[:, 0] = -9
    labels = dense + random.normal(size=dense.shape) > 0.5
    result = compare(dense, pruned, "binary logits", labels, metric="f1")
    expected = [f1_score(labels, x > 0, average="macro", zero_division=0) for x in (dense, pruned)]
    assert [result.dense, result.pruned] == pytest.approx(expected)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("width", [1, 2])
def test_ndcg_is_the_default_with_groups(seed, width):
    random, dense, pruned = outputs(seed, 300, width)
    groups = random.geometric(0.1, 300) * 1000  # Scattered, and from one row to over ten.
    labels = random.choice([-1, 0, 1, 3], 300, p=[0.1, 0.6, 0.2, 0.1])
    rows = [(groups == group) & (labels >= 0) for group in np.unique(groups)]
    rows = [row for row in rows if row.sum() > 1]

    result = compare(dense, pruned, "scores" if width == 1 else "logits", labels, groups)

    scores = [x[:, 0] if width == 1 else x[:, 1] - x[:, 0] for x in (dense, pruned)]
    expected = [np.mean([ndcg_score([labels[r]], [x[r]], k=10) for r in rows]) for x in scores]
    assert (result.metric, result.samples) == ("ndcg", np.sum(rows))
    assert [result.dense, result.pruned] == pytest.approx(expected)


def test_ndcg_without_labels_takes_the_dense_scores_as_gains():
    _, dense, pruned = outputs(0, 120)
    result = compare(dense, pruned, "scores", groups=np.arange(120) // 12)
    gains = dense.reshape(10, 12) - dense.reshape(10, 12).min(1, keepdims=True)
    expected = ndcg_score(gains, pruned.reshape(10, 12), k=10)
    assert [result.dense, result.pruned] == pytest.approx([1, expected])
    with pytest.raises(PrunerError, match="nothing for ndcg to score"):
        compare(dense, pruned, "scores", groups=np.arange(120))


def test_spearman():
    random, dense, pruned = outputs(0, 100)
    labels = (dense + random.normal(size=100)).round()
    for given, truth in [(labels, labels), (None, dense)]:
        result = compare(dense, pruned, "scores", given, metric="spearman")
        expected = [stats.spearmanr(x, truth).statistic for x in (dense, pruned)]
        assert [result.dense, result.pruned] == pytest.approx(expected)
    assert compare(dense, 0 * dense, "scores", metric="spearman").drop == 1


@pytest.mark.parametrize("metric", ["ndcg", "spearman"])
def test_one_broken_score_gives_the_worst_drop(metric):
    _, dense, pruned = outputs(0, 40)
    pruned[7] = np.nan
    assert compare(dense, pruned, "scores", None, np.arange(40) // 4, metric).drop == WORST


@pytest.mark.parametrize(
    ("metric", "count"), [("accuracy", 400), ("accuracy", 3000), ("f1", 400), ("spearman", 400)]
)
def test_the_interval_is_that_of_scipys_paired_bootstrap(metric, count):
    random, dense, pruned = outputs(0, count)
    labels = dense + random.normal(size=count) / 2
    labels = labels if metric == "spearman" else labels > 0

    def figure(x, y, axis):
        if metric == "spearman":
            return stats.pearsonr(*stats.rankdata([x, y], axis=-1), axis=axis).statistic
        if metric == "accuracy":
            return ((x > 0) == y).mean(axis)
        sides = [(x > 0, y), (x <= 0, ~y)]
        return sum((a & b).sum(axis) / (a.sum(axis) + b.sum(axis)) for a, b in sides)

    def drop(dense, pruned, labels, axis):
        return 1 - figure(pruned, labels, axis) / figure(dense, labels, axis)

    low, high = stats.bootstrap(
        (dense, pruned, labels), drop, paired=True, n_resamples=1000, method="percentile", rng=0
    ).confidence_interval
    result = compare(dense, pruned, "scores", labels, metric=metric)
    assert result.drop_interval == pytest.approx((low, high), abs=0.1 * (high - low))


def test_the_rows_of_a_group_are_resampled_together():
    _, dense, pruned = outputs(0, 40, 3)
    alone = compare(dense, pruned, "logits")
    rows = np.repeat(np.arange(40), 9)
    assert compare(dense[rows], pruned[rows], "logits", groups=rows).drop_interval == (
        pytest.approx(alone.drop_interval)
    )


def test_a_few_samples_without_a_changed_decision_leave_room_for_doubt():
    _, dense, _ = outputs(0, 30, 3)
    assert compare(dense, dense, "logits").drop_interval == (0, 0)
    assert compare(dense, 2 * dense, "logits").drop_interval == (0, 3 / 30)
    assert compare(dense[:1], dense[:1], "logits").drop_interval is None
