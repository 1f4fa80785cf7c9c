"""The metrics that compare a model's output values with the dense model's: cosine and error."""

from collections.abc import Iterable
from typing import Any, Self

import numpy as np

from pruner.data.batches import Batch
from pruner.evaluation.metrics.base import Metric
from pruner.evaluation.predictions import Array, Predictions, is_numeric
from pruner.reporting.comparison import RUINOUS_DROP, WORST

_ROUNDING = 1e-5
_RULED_OUT = -1e4
"""A model rules a class out with a constant logit as low as this, which would swamp the norm."""


class Cosine(Metric):
    """The mean cosine between the two models' vectors, which lie along the last axis."""

    name = "cosine"
    worst = -1.0

    def summary(self, predictions: Predictions) -> Predictions:
        return _without_inputs(predictions, [0])

    def rows(self, dense: Predictions, summary: Predictions) -> Array:
        old, new = dense.output.astype(float), summary.output.astype(float)
        norms = np.linalg.norm(old, axis=-1) * np.linalg.norm(new, axis=-1)
        cosines = np.clip((old * new).sum(-1) / np.where(norms, norms, 1), -1, 1)
        cosines = np.where((old == new).all(-1) & np.isfinite(norms), 1, cosines)
        is_real = dense.is_real(cosines.shape)
        parts = np.where(is_real, cosines, 0), is_real
        return np.column_stack([dense.sum_by_sample(part) for part in parts])


class Error(Metric):
    """The L2 norm of an output's change over that of the dense output, for the worst output."""

    name = "error"
    worst = WORST
    _origin: Any = 0
    """The norm of the dense output is its distance from this."""

    def summary(self, predictions: Predictions) -> Predictions:
        numeric = [index for index, y in enumerate(predictions.outputs) if is_numeric(y)]
        return _without_inputs(predictions, numeric)

    def rows(self, dense: Predictions, summary: Predictions) -> Array:
        """Return each output's squared change and squared norm, and a last column of ones."""
        columns = []
        for index, (old, new) in enumerate(zip(dense.outputs, summary.outputs, strict=True)):
            is_ruled_out_in_both = (old == new) & (old <= _RULED_OUT)
            counts = dense.is_real(old.shape, index) & ~is_ruled_out_in_both
            # One buffer serves all steps, because a language model's logits are large.
            squares = np.zeros(old.shape)
            for values in (new, self._origin):
                np.subtract(values, old, out=squares, where=counts, dtype=float)
                columns.append(dense.sum_by_sample(np.square(squares, out=squares)))
        return np.column_stack([*columns, np.ones(dense.batch.size)])

    def value(self, sums: Array) -> Array:
        change, norm = sums[..., 0:-1:2], sums[..., 1:-1:2]
        return np.asarray(np.sqrt(change / np.where(norm, norm, 1)).max(-1))

    def drop(self, dense: Array, pruned: Array) -> Array:
        return pruned


class CentredError(Error):
    """The error of a single output, relative to how much the dense one varies about its mean."""

    def __init__(self, mean: Array) -> None:
        self._origin = mean

    @classmethod
    def if_offset(cls, dense: Iterable[Predictions]) -> Self | None:
        """Return the metric if the first output is so far from zero that `Error` hides damage."""
        sums, squares, count = [], 0.0, 0
        for batch in (batch for batch in dense if batch.output.ndim):
            output = batch.output.reshape(-1, 1) if batch.output.ndim < 2 else batch.output
            rows = output[batch.is_real(output.shape[:-1])]
            sums.append(rows.sum(0, dtype=float))
            squares += float(np.sum(np.einsum("ij,ij->i", rows, rows, dtype=float)))
            count += len(rows)
        if len({each.shape for each in sums}) > 1 or not (count and squares):
            return None
        mean = np.sum(sums, axis=0) / count
        varying_share = 1 - count * (mean @ mean) / squares
        return cls(mean) if _ROUNDING**2 < varying_share < RUINOUS_DROP**2 else None


def _without_inputs(predictions: Predictions, indices: list[int]) -> Predictions:
    """Return what is worth storing of a batch: these outputs, its size and their padding."""
    empty = Batch(np.empty((predictions.batch.size, 0)))
    masks = [predictions.padding_masks[index] for index in indices]
    return Predictions(empty, [predictions.outputs[index] for index in indices], masks)
