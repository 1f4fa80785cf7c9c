"""A metric that the caller gives as a function."""

import math
from collections.abc import Callable, Sequence
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np

from pruner.data.batches import map_arrays
from pruner.errors import PrunerError
from pruner.evaluation.bootstrap import Units
from pruner.evaluation.metrics.base import Metric, Score
from pruner.evaluation.predictions import Array, Predictions, is_broken, is_numeric
from pruner.reporting.comparison import WORST

_RESERVED_NAMES = ("perplexity", "agreement", "cosine", "error")
"""A comparison describes these metrics in words that would be wrong for a function."""


class _Arguments(NamedTuple):
    outputs: list[Array]
    labels: Any
    size: int


class Custom(Metric):
    """Calls `function(outputs, labels)` with all samples at once, as an AUC needs them."""

    worst = -WORST

    def __init__(self, function: Callable[[Any, Any], Any]) -> None:
        name = getattr(function, "__name__", "")
        self.name = name if name.isidentifier() and name not in _RESERVED_NAMES else "score"
        self._function = function

    def summary(self, predictions: Predictions) -> _Arguments:
        return _Arguments(predictions.outputs, predictions.batch.labels, predictions.batch.size)

    def rows(self, dense: _Arguments, summary: _Arguments) -> _Arguments:
        return summary

    def score(self, batches: Sequence[_Arguments], units: Units) -> Score:
        """Call the function for each run of batches of one shape, and average by their sizes."""
        total, count = 0.0, sum(batch.size for batch in batches)
        for _, alike in groupby(batches, lambda batch: [y.shape[1:] for y in batch.outputs]):
            each_outputs, each_labels, sizes = zip(*alike, strict=True)
            outputs = list(map(np.concatenate, zip(*each_outputs, strict=True)))
            if any(is_numeric(output) and is_broken(output).any() for output in outputs):
                return Score(math.nan, count, None)
            labels = map_arrays(lambda *arrays: np.concatenate(arrays), *each_labels)
            total += sum(sizes) * self._call(outputs[0] if len(outputs) == 1 else outputs, labels)
        return Score(total / count, count, None)

    def _call(self, outputs: Any, labels: Any) -> float:
        result = self._function(outputs, labels)
        try:
            return float(result)
        except (TypeError, ValueError) as error:
            raise PrunerError(
                f"the metric must return one number, not {type(result).__name__}"
            ) from error
