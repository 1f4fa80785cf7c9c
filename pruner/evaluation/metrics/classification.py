"""The metrics of a classifier: accuracy, agreement and macro F1."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from pruner.evaluation.bootstrap import Units
from pruner.evaluation.metrics.base import Baselines, Metric, Score
from pruner.evaluation.metrics.decisions import BROKEN, UNSCORED, DecisionReader, Decisions
from pruner.evaluation.predictions import Array, Predictions


class Accuracy(Metric):
    """The share of decisions that match the labels or, as `agreement`, the dense model's."""

    counts_hits = True

    def __init__(self, reader: DecisionReader) -> None:
        self.reader, self.uses_labels = reader, reader.uses_labels
        self.name = "accuracy" if reader.uses_labels else "agreement"
        self._columns = 1
        self.true_counts = self.predicted_counts = np.zeros((1, 2))
        """How often each class is right, and how often the dense model gives it, by column."""

    def summary(self, predictions: Predictions) -> Decisions:
        return self.reader.read(predictions)

    def prepare(self, dense: Iterable[Decisions]) -> None:
        widths, classes = set(), 2
        for decisions in dense:
            widths.add(decisions.predicted.shape[-1])
            for values in self._right_and_predicted(decisions, decisions):
                classes = max(classes, values.max(initial=0) + 1)
        # An axis whose length varies between batches holds positions, and not several labels.
        self._columns = widths.pop() if len(widths) == 1 else 1
        self.true_counts, self.predicted_counts = np.zeros((2, self._columns, classes))
        for decisions in dense:
            right, predicted = self._right_and_predicted(decisions, decisions)
            is_scored = (right >= 0) & (predicted >= 0)
            columns = np.nonzero(is_scored)[-1]
            np.add.at(self.true_counts, (columns, right[is_scored]), 1)
            np.add.at(self.predicted_counts, (columns, predicted[is_scored]), 1)

    def rows(self, dense: Decisions, summary: Decisions) -> Any:
        right, predicted = self._right_and_predicted(dense, summary)
        is_scored = self._is_scored(right)
        hits = (is_scored & (predicted == right)).sum(axis=(1, 2))
        has_nan = (is_scored & (predicted == BROKEN)).any(axis=(1, 2))
        return np.column_stack([np.where(has_nan, np.nan, hits), is_scored.sum(axis=(1, 2))])

    def baselines(self) -> Baselines:
        scored = self.true_counts.sum()
        hits_by_chance = self.true_counts * _shares(self.predicted_counts)
        return Baselines(self.true_counts.max(-1).sum() / scored, hits_by_chance.sum() / scored)

    @property
    def rare_count(self) -> int:
        """The number of decisions for which the commonest answer is wrong."""
        return int(self.true_counts.sum() - self.true_counts.max(-1).sum())

    def _is_scored(self, right: Array) -> Array:
        return np.asarray(right != UNSCORED)

    def _right_and_predicted(self, dense: Decisions, summary: Decisions) -> tuple[Array, Array]:
        """The labels are right or, without any, the dense model's decisions."""
        right = dense.predicted if dense.labels is None else dense.labels
        shape = (len(right), -1, self._columns)
        return right.reshape(shape), summary.predicted.reshape(shape)


class RareAccuracy(Accuracy):
    """Accuracy or agreement on only those decisions for which the commonest answer is wrong."""

    def _is_scored(self, right: Array) -> Array:
        return np.asarray((right != UNSCORED) & (right != self.true_counts.argmax(-1)))


class F1(Accuracy):
    """The unweighted mean of each class's F1 score, as scikit-learn's `average="macro"`.

    A class that is neither a label nor predicted is left out. For a model that says yes or no to
    several labels, it is the mean over all labels of the F1 score of yes.
    """

    def __init__(self, reader: DecisionReader) -> None:
        super().__init__(reader)
        self.name = "f1"

    @property
    def _is_multi_label(self) -> bool:
        return self._columns > 1

    def rows(self, dense: Decisions, summary: Decisions) -> tuple[Array, Array]:
        """Return the rows of `Accuracy`, and one row for each class that occurs in each sample.

        The latter hold the sample, the class, its hits, and its labels plus its predictions.
        """
        right, predicted = self._right_and_predicted(dense, summary)
        classes = max(right.max(initial=0), predicted.max(initial=0)) + 1
        is_scored = (right >= 0) & (predicted >= 0)

        def counts(values: Array, chosen: Array) -> Array:
            if self._is_multi_label:
                return np.asarray((chosen & (values == 1)).sum(axis=1))
            cells = np.nonzero(chosen)[0] * classes + values[chosen]
            flat = np.bincount(cells, minlength=len(values) * classes)
            return flat.reshape(len(values), classes)

        hits = counts(right, is_scored & (right == predicted))
        mentions = counts(right, is_scored) + counts(predicted, is_scored)
        cells = np.nonzero(mentions)
        return super().rows(dense, summary), np.column_stack([*cells, hits[cells], mentions[cells]])

    def score(self, batches: Sequence[tuple[Array, Array]], units: Units) -> Score:
        sample_rows = np.concatenate([rows for rows, _ in batches])
        starts = np.cumsum([0, *(len(rows) for rows, _ in batches)])
        samples = np.concatenate([rows[:, 0] + starts[i] for i, (_, rows) in enumerate(batches)])
        _, classes, hits, mentions = np.concatenate([rows for _, rows in batches]).T
        present, columns = np.unique(classes, return_inverse=True)
        counts = np.zeros((units.count, len(present), 2))
        np.add.at(counts, (units.of_sample[samples], columns), np.column_stack([hits, mentions]))
        totals = np.hstack([counts[..., 0], counts[..., 1], units.totals(sample_rows[:, 1:])])
        value = np.nan if np.isnan(sample_rows).any() else float(self.value(totals.sum(0)))
        return Score(value, int(np.count_nonzero(sample_rows[:, 1])), totals)

    def value(self, sums: Array) -> Array:
        return self._macro_f1(*np.split(sums[..., :-1], 2, axis=-1))

    def baselines(self) -> Baselines:
        def expected(shares: Array) -> float:
            """The score of a model that gives the classes in these shares, blind to its input."""
            hits = self.true_counts * shares
            mentions = self.true_counts + shares * self.true_counts.sum(-1, keepdims=True)
            classes = np.s_[:, 1] if self._is_multi_label else np.s_[0, :]
            return float(self._macro_f1(hits[classes], mentions[classes]))

        commonest = np.arange(self.true_counts.shape[1]) == self.true_counts.argmax(-1)[:, None]
        return Baselines(expected(commonest), expected(_shares(self.predicted_counts)))

    def _macro_f1(self, hits: Array, mentions: Array) -> Array:
        classes = self._columns if self._is_multi_label else np.count_nonzero(mentions, axis=-1)
        return np.asarray((2 * hits / np.where(mentions, mentions, 1)).sum(-1) / classes)


def _shares(counts: Array) -> Array:
    return np.asarray(counts / np.maximum(counts.sum(-1, keepdims=True), 1))
