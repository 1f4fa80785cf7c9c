"""The metrics of a model that gives each sample one score: nDCG and Spearman's correlation."""

from collections.abc import Iterable, Sequence

import numpy as np

from pruner.data.runnable import Task
from pruner.evaluation.bootstrap import Units
from pruner.evaluation.metrics.base import Baselines, Metric, Score
from pruner.evaluation.predictions import Array, Predictions

_TOP = 10


class _RankingMetric(Metric):
    """Ranks depend on all samples, so `rows` only collects scores, and `score` ranks them."""

    def __init__(self, task: Task, uses_labels: bool) -> None:
        self._task, self.uses_labels = task, uses_labels

    def summary(self, predictions: Predictions) -> Array:
        """Return `[samples, 2]`: each sample's score, and its true value or NaN for none."""
        size = predictions.batch.size
        output = predictions.output.reshape(size, -1).astype(float)
        # Of two classes, the second is the relevant one.
        is_pair_of_logits = output.shape[1] == 2 and self._task != "probabilities"
        scores = output[:, 1] - output[:, 0] if is_pair_of_logits else output[:, -1]
        scores = np.where(np.isfinite(scores), scores, np.nan)
        if not self.uses_labels:
            return np.column_stack([scores, scores])
        labels = predictions.labels.reshape(size).astype(float)
        is_unlabelled = (labels < 0) & self._skips_negative_labels()
        return np.column_stack([scores, np.where(is_unlabelled, np.nan, labels)])

    def rows(self, dense: Array, summary: Array) -> Array:
        return np.column_stack([summary[:, 0], dense[:, 1]])

    def score(self, batches: Sequence[Array], units: Units) -> Score:
        scores, true = np.concatenate(batches).T
        is_scored = np.isfinite(true) | (not self.uses_labels)
        if np.isnan(scores[is_scored]).any():
            return Score(np.nan, int(is_scored.sum()), None)
        return self.score_rows(self._statistics(scores, true), units)

    def _skips_negative_labels(self) -> bool:
        return True

    def _statistics(self, scores: Array, true: Array) -> Array:
        """Return `[samples, statistics]`, with zeros where `true` is NaN."""
        raise NotImplementedError


class Ndcg(_RankingMetric):
    """The mean over the groups of nDCG at 10, as scikit-learn's `ndcg_score` gives it for each.

    The gain of a row is its label. Without labels it is the dense model's score, less the lowest in
    its group. A group of one row has no order, and is left out.
    """

    name = "ndcg"

    def __init__(self, task: Task, uses_labels: bool, groups: Array) -> None:
        """`groups` holds the group id of every sample."""
        super().__init__(task, uses_labels)
        order = np.argsort(groups, kind="stable")
        self._members = np.split(order, np.flatnonzero(np.diff(groups[order])) + 1)
        self._random_order = 0.0

    def prepare(self, dense: Iterable[Array]) -> None:
        true = np.concatenate(list(dense))[:, 1]
        all_tied = self._statistics(np.zeros(len(true)), true)
        self._random_order = float(self.value(all_tied.sum(0)))

    def baselines(self) -> Baselines:
        return Baselines(self._random_order, self._random_order)

    def _statistics(self, scores: Array, true: Array) -> Array:
        """Give each row an equal share of its group's nDCG, and of its group's count of one."""
        rows = np.zeros((len(scores), 2))
        for group in self._members:
            members = group[np.isfinite(true[group])]
            if len(members) < 2:
                continue
            gains = true[members] - (0 if self.uses_labels else true[members].min())
            ideal = _discounted_gain(gains, gains)
            if ideal or self.uses_labels:
                ndcg = _discounted_gain(scores[members], gains) / ideal if ideal else 0
                rows[members] = np.array([ndcg, 1]) / len(members)
        return rows


class Spearman(_RankingMetric):
    """The correlation of the scores' ranks with the true ranks. It is 0 if either is constant."""

    name = "spearman"
    worst = -1.0

    def value(self, sums: Array) -> Array:
        x, y, xx, yy, xy = np.moveaxis(sums[..., :-1] / sums[..., -1:], -1, 0)
        spread = np.sqrt(np.maximum((xx - x * x) * (yy - y * y), 0))
        return np.asarray(np.clip((xy - x * y) / np.where(spread, spread, np.inf), -1, 1))

    def baselines(self) -> Baselines:
        return Baselines(0, 0)

    def _skips_negative_labels(self) -> bool:
        return self._task not in ("scores", "other")  # A regression's target may be negative.

    def _statistics(self, scores: Array, true: Array) -> Array:
        is_scored = np.isfinite(true)
        x, y = _centred_ranks(scores[is_scored]), _centred_ranks(true[is_scored])
        rows = np.zeros((len(scores), 6))
        rows[is_scored] = np.column_stack([x, y, x * x, y * y, x * y, np.ones(len(x))])
        return rows


def _discounted_gain(scores: Array, gains: Array) -> float:
    """Return the DCG of the top rows by score. Tied rows share their mean gain."""
    _, ties, counts = np.unique(-scores, return_inverse=True, return_counts=True)
    ordered = np.repeat(np.bincount(ties, gains) / counts, counts)[:_TOP]
    return float(np.sum(ordered / np.log2(np.arange(len(ordered)) + 2)))


def _centred_ranks(values: Array) -> Array:
    """Return ranks with a mean of zero. Tied values share their mean rank."""
    _, ties, counts = np.unique(values, return_inverse=True, return_counts=True)
    return np.asarray((np.cumsum(counts) - counts / 2 - len(values) / 2)[ties])
