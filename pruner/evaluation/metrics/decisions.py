"""Reads a classifier's outputs and labels as decisions: a class, or a yes or no for each output."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from pruner.evaluation.metrics.perplexity import next_token_targets
from pruner.evaluation.predictions import Array, Predictions, is_broken

UNSCORED, BROKEN = -1, -2


class Decisions(NamedTuple):
    """One batch. Both arrays have the shape [samples, decisions for each sample, columns].

    There is one column, unless the model says yes or no to each of several labels.
    """

    predicted: Array
    """A class, 0 or 1 for no or yes, UNSCORED at padding, or BROKEN where the model gave NaN."""
    labels: Array | None
    """UNSCORED where there is padding or no label."""


@dataclass(frozen=True)
class DecisionReader:
    threshold: float | None
    """Each output above it means yes. If it is None, the largest of the last axis is the class."""
    uses_labels: bool
    labels_are_one_hot: bool = False
    labels_are_tokens: bool = False
    """Each position is scored on the label of the next, as in a causal language model."""

    def read(self, predictions: Predictions) -> Decisions:
        output = predictions.output
        if self.threshold is None:
            predicted = np.where(is_broken(output).any(-1), BROKEN, output.argmax(-1))
        else:
            predicted = np.where(is_broken(output), BROKEN, output > self.threshold)
        is_real = predictions.is_real(predicted.shape)
        columns = output.shape[-1] if self.threshold is not None and output.ndim > 1 else 1

        def by_sample(values: Array, is_scored: Array) -> Array:
            values = np.where(is_scored, values, UNSCORED).astype(np.int32)
            size = predictions.batch.size
            if values.shape[:1] == (size,):
                return values.reshape(size, -1, columns)
            # Without a batch axis, all decisions count for the first sample.
            values = values.reshape(1, -1, columns)
            return np.pad(values, [(0, size - 1), (0, 0), (0, 0)], constant_values=UNSCORED)

        if not self.uses_labels:
            return Decisions(by_sample(predicted, is_real), None)
        labels = self._labels(predictions).reshape(predicted.shape)
        return Decisions(by_sample(predicted, is_real), by_sample(labels, is_real & (labels >= 0)))

    def _labels(self, predictions: Predictions) -> Array:
        if self.labels_are_tokens:
            return next_token_targets(predictions)
        labels = predictions.labels.astype(float)
        if self.labels_are_one_hot:
            is_labelled = labels.any(-1) & (labels >= 0).all(-1)
            return np.where(is_labelled, labels.argmax(-1), UNSCORED)
        return labels
