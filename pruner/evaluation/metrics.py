"""The measures of a model's quality. Each takes outputs batch by batch, and leaves padding out."""

import math
from collections.abc import Callable, Iterable, Iterator
from itertools import groupby
from typing import Any

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from pruner.data.batches import Batch, map_arrays
from pruner.data.disk_list import DiskList
from pruner.data.request import MASK, TOKENS
from pruner.errors import PrunerError
from pruner.reporting.comparison import WORST

Array = NDArray[Any]
Runs = Iterable[tuple[Batch, list[Array]]]
"""Each batch, with a model's outputs for it."""


class Metric:
    """By default, higher is better. A model that gives NaN scores NaN."""

    name: str
    worst = 0.0

    def score(self, runs: Runs) -> float:
        raise NotImplementedError

    def score_dense(self, runs: Runs) -> float:
        """Score the dense model, and keep what later scores need of it."""
        return self.score(runs)

    def drop(self, dense: float, pruned: float) -> float:
        return (dense - pruned) / (abs(dense) or 1)

    def close(self) -> None:
        pass


class Accuracy(Metric):
    name = "accuracy"

    def __init__(self, one_hot: bool, threshold: float | None) -> None:
        """With a `threshold`, each output says yes or no. Otherwise the largest names a class."""
        self._one_hot, self._threshold = one_hot, threshold

    def score(self, runs: Runs) -> float:
        return _mean(self._hits(batch, outputs[0]) for batch, outputs in runs)

    def choices(self, width: int) -> int:
        """Among how many answers a model with outputs of this width chooses."""
        return width if self._threshold is None else 2

    def _hits(self, batch: Batch, output: Array) -> Array:
        predicted = _decisions(output, self._threshold)
        labels = main_labels(batch.labels)
        if self._one_hot:
            labels = np.where(labels.any(-1), labels.argmax(-1), -1)
        labels = labels.reshape(predicted.shape)
        hits = np.where(np.isnan(predicted), np.nan, predicted == labels)
        return _unpadded(hits, batch, output)[_unpadded(labels, batch, output) >= 0]


class Perplexity(Metric):
    name = "perplexity"
    worst = WORST

    def __init__(self, from_labels: bool, probabilities: bool) -> None:
        """Without labels, each position predicts the input's next token."""
        self._from_labels, self._probabilities = from_labels, probabilities

    def score(self, runs: Runs) -> float:
        loss = _mean(row for batch, outputs in runs for row in self._losses(batch, outputs[0]))
        return float(np.exp(np.minimum(loss, math.log(WORST / 1e10))))

    def drop(self, dense: float, pruned: float) -> float:
        return pruned / dense - 1

    def _losses(self, batch: Batch, output: Array) -> Iterator[Array]:
        real = np.ones(output.shape[:-1], bool)
        if (mask := _mask(batch, output)) is not None:
            real &= mask
        if self._from_labels:
            targets = main_labels(batch.labels).reshape(real.shape).astype(np.int64)
            real &= targets >= 0
        else:
            tokens = batch.inputs[TOKENS] if isinstance(batch.inputs, dict) else batch.inputs
            output, targets, real = output[:, :-1], tokens[:, 1:], real[:, :-1] & real[:, 1:]
        # A sample at a time, because each step copies the logits.
        for scores, wanted, kept in zip(output, targets, real, strict=True):
            logits = scores[kept].astype(np.float32, copy=False)
            if self._probabilities:
                logits = np.log(np.maximum(logits, np.finfo(np.float32).tiny))
            logits -= logits.max(-1, keepdims=True)
            chosen = logits[np.arange(len(logits)), wanted[kept]]
            yield np.log(np.exp(logits, out=logits).sum(-1, dtype=np.float64)) - chosen


class SimilarityToDense(Metric):
    """A metric without labels, which keeps the dense outputs on disk to compare with."""

    perfect = 1.0

    def __init__(self) -> None:
        self._dense = DiskList()

    def summary(self, batch: Batch, outputs: list[Array]) -> Any:
        """What the metric needs of a batch's outputs."""
        raise NotImplementedError

    def similarity(self, summaries: Iterable[tuple[Any, Any]]) -> float:
        raise NotImplementedError

    def score_dense(self, runs: Runs) -> float:
        for run in runs:
            summary = self.summary(*run)
            if not all(np.isfinite(array).all() for array in tf.nest.flatten(summary)):
                return math.nan
            self._dense.append(summary)
        return self.perfect

    def score(self, runs: Runs) -> float:
        return self.similarity(zip(self._dense, (self.summary(*run) for run in runs), strict=True))

    def close(self) -> None:
        self._dense.close()


class Agreement(SimilarityToDense):
    name = "agreement"

    def __init__(self, threshold: float | None) -> None:
        super().__init__()
        self._threshold = threshold

    def summary(self, batch: Batch, outputs: list[Array]) -> Array:
        return _unpadded(_decisions(outputs[0], self._threshold), batch, outputs[0])

    def similarity(self, summaries: Iterable[tuple[Array, Array]]) -> float:
        return _mean(np.where(np.isnan(new), np.nan, new == old) for old, new in summaries)


class Cosine(SimilarityToDense):
    name = "cosine"
    worst = -1.0

    def summary(self, batch: Batch, outputs: list[Array]) -> Array:
        return _unpadded(outputs[0], batch, outputs[0])

    def similarity(self, summaries: Iterable[tuple[Array, Array]]) -> float:
        return _mean(_cosines(old.astype(float), new.astype(float)) for old, new in summaries)


class Error(SimilarityToDense):
    """The relative L2 error of the output that has the largest one."""

    name = "error"
    perfect = 0.0
    worst = WORST

    def summary(self, batch: Batch, outputs: list[Array]) -> list[Array]:
        return [_unpadded(output, batch, output) for output in outputs if is_numeric(output)]

    def similarity(self, summaries: Iterable[tuple[list[Array], list[Array]]]) -> float:
        squares = sum(np.array(list(map(_squares, old, new))) for old, new in summaries)
        missed, whole = np.transpose(squares)
        return float(np.sqrt(missed / np.where(whole, whole, 1)).max())

    def drop(self, dense: float, pruned: float) -> float:
        return pruned


class Custom(Metric):
    """A function of outputs and labels. It gets all at once, as an F1 score or an AUC must."""

    worst = -WORST

    def __init__(self, function: Callable[[Any, Any], Any]) -> None:
        name = getattr(function, "__name__", "")
        self.name = name if name.isidentifier() and name not in _RESERVED_NAMES else "score"
        self._function = function

    def score(self, runs: Runs) -> float:
        total = count = 0.0
        for _, group in groupby(runs, lambda run: [output.shape[1:] for output in run[1]]):
            batches, each = zip(*group, strict=True)
            outputs = list(map(np.concatenate, zip(*each, strict=True)))
            if any(is_numeric(output) and _is_broken(output).any() for output in outputs):
                return math.nan
            labels = map_arrays(lambda *all_: np.concatenate(all_), *(b.labels for b in batches))
            size = sum(batch.size for batch in batches)
            total += size * self._called(outputs[0] if len(outputs) == 1 else outputs, labels)
            count += size
        return total / count

    def _called(self, outputs: Any, labels: Any) -> float:
        result = self._function(outputs, labels)
        try:
            return float(result)
        except (TypeError, ValueError) as error:
            raise PrunerError(
                f"the metric must return one number, not {type(result).__name__}"
            ) from error


_RESERVED_NAMES = (Perplexity.name, Agreement.name, Cosine.name, Error.name)
"""A comparison words these in ways of their own."""


def is_numeric(array: Array) -> bool:
    return array.dtype.kind not in "OSU"


def main_labels(labels: Any) -> Array:
    """The labels of the main output, which is the first."""
    return np.asarray(tf.nest.flatten(labels)[0])


def _mean(parts: Iterable[Array]) -> float:
    total, count = 0.0, 0
    for part in parts:
        total, count = total + float(part.sum(dtype=np.float64)), count + part.size
    if not count:
        raise PrunerError("the samples hold nothing to score: no label, or no second token")
    return total / count


def _mask(batch: Batch, output: Array) -> NDArray[np.bool_] | None:
    """Which tokens are real, if there is padding and the output has a row for each token."""
    mask = batch.inputs.get(MASK) if isinstance(batch.inputs, dict) else None
    if mask is None or output.ndim < 3 or mask.shape != output.shape[:2]:
        return None
    return np.asarray(mask != 0)


def _unpadded(values: Array, batch: Batch, output: Array) -> Array:
    mask = _mask(batch, output)
    return values if mask is None else values[mask]


def _is_broken(output: Array) -> Array:
    """Mark NaN and infinity. Minus infinity is valid: it is the logit of a class that is ruled out."""
    return ~(output < np.inf)


def _decisions(output: Array, threshold: float | None) -> Array:
    """The top class of each row, or yes or no for each value. NaN where the output is broken."""
    if threshold is not None:
        return np.where(_is_broken(output), np.float32("nan"), output > threshold)
    classes = output.argmax(-1).astype(np.float32)
    return np.where(_is_broken(output).any(-1), np.float32("nan"), classes)


def _cosines(old: Array, new: Array) -> Array:
    norms = np.linalg.norm(old, axis=-1) * np.linalg.norm(new, axis=-1)
    both_zero = ~(old.any(-1) | new.any(-1))
    cosines = np.clip((old * new).sum(-1) / np.where(norms, norms, 1), -1, 1)
    return np.where(both_zero, 1, cosines)


def _squares(old: Array, new: Array) -> tuple[float, float]:
    old = old.astype(float)
    return float(np.square(new.astype(float) - old).sum()), float(np.square(old).sum())
