"""What all metrics share.

A metric never holds all of a model's outputs. `summary` reduces a batch to what the metric needs,
and the dense model's summaries are kept on disk. `rows` turns a summary, beside the dense one, into
a few statistics for each sample. The figure is a function of their sums, so that the bootstrap can
compute it again for thousands of resamples without running a model.
"""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from pruner.evaluation.bootstrap import Units
from pruner.evaluation.predictions import Array, Predictions


class Score(NamedTuple):
    value: float
    """NaN if the model gave NaN."""
    samples: int
    """How many samples were scored."""
    totals: Array | None
    """The statistics, of shape [units, statistics]. None if the figure cannot be resampled."""


class Baselines(NamedTuple):
    """What a model would score without looking at its inputs."""

    constant: float
    """By giving every sample the same answer: the commonest label, or one score."""
    chance: float
    """By giving the dense model's answers in a random order."""


class Metric:
    """Unless a subclass says otherwise, higher is better and the figure is a mean."""

    name: str
    worst = 0.0
    """The figure that is reported for a model that gives NaN."""
    uses_labels = False
    """If not, the dense model's outputs are the truth."""
    counts_hits = False
    """The figure is a share of decisions, so it moves in steps."""

    def summary(self, predictions: Predictions) -> Any:
        raise NotImplementedError

    def prepare(self, dense: Iterable[Any]) -> None:
        """Learn what is needed from all the dense model's summaries, before anything is scored."""

    def rows(self, dense: Any, summary: Any) -> Any:
        """Return `[samples, statistics]`. The last column counts the values that were scored."""
        raise NotImplementedError

    def score(self, batches: Sequence[Any], units: Units) -> Score:
        """Combine the `rows` of all batches."""
        return self.score_rows(np.concatenate(batches), units)

    def score_rows(self, rows: Array, units: Units) -> Score:
        totals = units.totals(rows)
        return Score(float(self.value(totals.sum(0))), int(np.count_nonzero(rows[:, -1])), totals)

    def value(self, sums: Array) -> Array:
        """Compute the figure from sums of shape `[..., statistics]`."""
        return np.asarray(sums[..., 0] / sums[..., -1])

    def drop(self, dense: Array, pruned: Array) -> Array:
        return np.asarray((dense - pruned) / np.where(dense, np.abs(dense), 1))

    def baselines(self) -> Baselines | None:
        """Available after `prepare`, for a metric that has them."""
        return None
