"""Applies one metric to one output: first to the dense model, and then to any pruned one."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from pruner.data.disk_list import DiskList
from pruner.evaluation.bootstrap import Units, resampled_sums
from pruner.evaluation.metrics.base import Metric, Score
from pruner.evaluation.predictions import Array, Predictions
from pruner.reporting.comparison import WORST


class Scorer:
    """Call `record_dense` for each batch, then `score_dense`. `close` frees its file."""

    dense: Score

    def __init__(self, metric: Metric, units: Units, output: int | None = None) -> None:
        """`output` is the index of the one output to score. Without it, the metric sees all."""
        self.metric, self._units, self.output = metric, units, output
        self.dense_summaries = DiskList()

    @property
    def has_figure(self) -> bool:
        """Whether the dense model has a finite figure, on at least one sample."""
        return self.dense.samples > 0 and math.isfinite(self.dense.value)

    def record_dense(self, predictions: Predictions) -> None:
        self.dense_summaries.append(self._summary(predictions))

    def score_dense(self) -> None:
        self.metric.prepare(self.dense_summaries)
        self.dense = self.score([self.metric.rows(x, x) for x in self.dense_summaries])

    def rows(self, batch_index: int, predictions: Predictions) -> Any:
        """Return a pruned model's statistics for one batch."""
        return self.metric.rows(self.dense_summaries[batch_index], self._summary(predictions))

    def score(self, rows: Sequence[Any]) -> Score:
        return self.metric.score(rows, self._units)

    def drop(self, pruned: Score) -> float:
        if not math.isfinite(pruned.value):
            return WORST
        drop = self.metric.drop(np.asarray(self.dense.value), np.asarray(pruned.value))
        return min(float(drop), WORST)

    def drop_interval(self, pruned: Score) -> tuple[float, float] | None:
        """Return the 95% percentile interval of the drop, from a paired bootstrap.

        It is None for a function of the caller's, and where a single sample or group was scored.
        """
        drop, figures = self.drop(pruned), self._resampled(self.dense, pruned)
        if figures is None or drop >= WORST:
            return None
        low, high = np.quantile(self.metric.drop(*figures), [0.025, 0.975])
        return min(float(low), drop), min(max(float(high), drop), WORST)

    def dense_standard_error(self) -> float:
        figures = self._resampled(self.dense)
        return 0.0 if figures is None else float(figures.std())

    def close(self) -> None:
        self.dense_summaries.close()

    def _summary(self, predictions: Predictions) -> Any:
        view = predictions if self.output is None else predictions.of_output(self.output)
        return self.metric.summary(view)

    def _resampled(self, *scores: Score) -> Array | None:
        """Return the figures of shape `[scores, resamples]`, on the same resamples for all."""
        totals = [score.totals for score in scores if score.totals is not None]
        if len(totals) < len(scores) or (is_scored := totals[0][:, -1] > 0).sum() < 2:
            return None
        parts = resampled_sums(*(array[is_scored] for array in totals))
        return np.hstack([[self.metric.value(sums) for sums in part] for part in parts])
