"""The perplexity of a model that predicts tokens."""

import math

import numpy as np

from pruner.evaluation.metrics.base import Metric
from pruner.evaluation.predictions import Array, Predictions
from pruner.reporting.comparison import WORST

_IGNORED = -100


class Perplexity(Metric):
    """The exponential of the mean cross-entropy of all predicted tokens. Lower is better."""

    name = "perplexity"
    worst = WORST

    def __init__(self, vocabulary: int, is_causal: bool, gives_probabilities: bool) -> None:
        """Unless the model `is_causal`, the labels give the token to predict at each position."""
        self.vocabulary, self.is_causal = vocabulary, is_causal
        self.uses_labels = not is_causal
        self._gives_probabilities = gives_probabilities

    def summary(self, predictions: Predictions) -> Array:
        """Return each sample's summed loss, and its number of predicted tokens."""
        output = predictions.output
        if self.is_causal:
            targets = next_token_targets(predictions)
        else:
            labels = predictions.labels.reshape(output.shape[:-1]).astype(np.int64)
            targets = np.where(predictions.is_real(labels.shape), labels, _IGNORED)
        # A sample at a time, because each step copies the logits.
        return np.array(list(map(self._loss_and_count, output, targets)))

    def rows(self, dense: Array, summary: Array) -> Array:
        return summary

    def value(self, sums: Array) -> Array:
        return np.asarray(np.exp(np.minimum(super().value(sums), math.log(WORST / 1e10))))

    def drop(self, dense: Array, pruned: Array) -> Array:
        return np.asarray(pruned / dense - 1)

    def _loss_and_count(self, scores: Array, targets: Array) -> tuple[float, int]:
        is_scored = targets >= 0
        logits = scores[is_scored].astype(np.float32, copy=False)
        if self._gives_probabilities:
            logits = np.log(np.maximum(logits, np.finfo(np.float32).tiny))
        logits -= logits.max(-1, keepdims=True)
        chosen = logits[np.arange(len(logits)), targets[is_scored]]
        losses = np.log(np.exp(logits, out=logits).sum(-1, dtype=np.float64)) - chosen
        return float(losses.sum()), len(losses)


def next_token_targets(predictions: Predictions) -> Array:
    """Return the token that each position of a causal model must predict, or -100 for none.

    Labels are read as transformers reads them: they line up with the input, and -100 leaves a token
    out. Labels that hold each position's next token already are not shifted again.
    """
    tokens = predictions.tokens
    is_real = predictions.is_real(tokens.shape)
    if predictions.batch.labels is None or predictions.labels.shape != tokens.shape:
        follows_a_token = np.roll(is_real, 1, axis=1)
        labels = np.where(is_real & follows_a_token, tokens, _IGNORED)
    else:
        labels = np.where(is_real, predictions.labels.astype(np.int64), _IGNORED)
        if _is_shifted(labels, tokens, is_real):
            return labels
    return np.pad(labels[:, 1:].astype(np.int64), [(0, 0), (0, 1)], constant_values=_IGNORED)


def _is_shifted(labels: Array, tokens: Array, is_real: Array) -> bool:
    can_check = (labels[:, :-1] >= 0) & is_real[:, 1:]
    matches_next = (labels[:, :-1] == tokens[:, 1:])[can_check]
    matches_same = (labels[:, :-1] == tokens[:, :-1])[can_check]
    return bool(matches_next.all() and not matches_same.all())
