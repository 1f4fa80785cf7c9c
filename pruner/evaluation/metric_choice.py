"""Chooses the metric that fits a model and its samples, or says why a wanted one does not."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from pruner.data import Samples
from pruner.data.runnable import Task
from pruner.errors import PrunerError
from pruner.evaluation import metrics
from pruner.evaluation.metrics import Array, Metric, is_numeric, main_labels
from pruner.recipes.data import METRICS
from pruner.recipes.validation import choose

MetricChoice = str | Callable[[Any, Any], Any] | None
_CLASSIFIERS = ("logits", "probabilities")


@dataclass(frozen=True)
class LabelKind:
    """What the labels are to the main output."""

    kind: Literal["indices", "one-hot", "yes or no", "targets", "unfit", "none"]
    problem: str = ""
    """Why they give no accuracy."""

    @property
    def has_classes(self) -> bool:
        return not self.problem


def choose_metric(wanted: MetricChoice, task: Task, samples: Samples, output: Array) -> Metric:
    """`output` is the dense model's main output for the first batch."""
    if callable(wanted):
        return metrics.Custom(wanted)
    if not is_numeric(output):
        raise PrunerError("the model's first output is text, so only a function can be its metric")
    label_kind = _label_kind(samples, task, output)
    name = checked_metric(wanted) or _default_metric(task, label_kind, samples)
    is_single = output.ndim < 2 or output.shape[-1] == 1

    def refusal(cause: str) -> PrunerError:
        return PrunerError(f"the metric {name} does not fit: {cause}")

    if name == "accuracy":
        if not label_kind.has_classes:
            raise refusal(label_kind.problem)
        threshold = _threshold(task, output) if label_kind.kind == "yes or no" else None
        return metrics.Accuracy(label_kind.kind == "one-hot", threshold)
    if name == "perplexity":
        if task != "language" and (label_kind.kind != "indices" or output.ndim < 3):
            raise refusal("it needs a causal language model, or the next tokens as labels")
        return metrics.Perplexity(task != "language", task == "probabilities")
    if name == "agreement":
        if task == "embedding":
            raise refusal("the model gives embeddings, not classes; use cosine")
        return metrics.Agreement(_threshold(task, output) if is_single else None)
    if name == "cosine":
        if is_single:
            raise refusal("the model gives single numbers, not vectors; use error")
        return metrics.Cosine()
    return metrics.Error()


def checked_metric(wanted: MetricChoice) -> MetricChoice:
    if wanted is None or callable(wanted):
        return wanted
    try:
        return choose(wanted, METRICS)
    except ValueError as error:
        raise PrunerError(f"metric: {error}") from None


def _default_metric(task: Task, label_kind: LabelKind, samples: Samples) -> str:
    if task == "language":
        return "perplexity"
    if task == "embedding":
        return "cosine"
    if label_kind.has_classes:
        return "accuracy"
    if label_kind.kind == "unfit" and samples.purpose == "evaluation":
        raise PrunerError(
            f"the evaluation's labels do not fit the model: {labelling.problem}; "
            "correct them, leave them out, or choose another metric"
        )
    return "agreement" if task in _CLASSIFIERS and label_kind.kind != "targets" else "error"


def _threshold(task: Task, output: Array) -> float:
    """Where a single output turns from no to yes."""
    looks_like_shares = task != "logits" and bool(((output >= 0) & (output <= 1)).all())
    return 0.5 if task == "probabilities" or looks_like_shares else 0.0


def _label_kind(samples: Samples, task: Task, output: Array) -> LabelKind:
    if samples.labels is None:
        return LabelKind("none", "the data has no labels")
    if isinstance(first := samples.labels[0], dict) and len(first) > 1:
        return LabelKind("targets", "the labels are a dict, which only a function can score")
    shape = main_labels(first).shape
    if not is_numeric(main_labels(first)):
        return LabelKind("unfit", "the labels are not numbers")

    def every(test: Callable[[Array], Any]) -> bool:
        return all(np.all(test(main_labels(y).astype(float))) for y in samples.labels or ())

    targets = LabelKind("targets", "the labels are not classes")
    has_classes = output.ndim > 1 and output.shape[-1] > 1
    if has_classes and shape in (output.shape[:-1], (*output.shape[:-1], 1)):
        if not every(lambda y: y == y.round()):
            return LabelKind("unfit", "class indices must be whole numbers")
        if not every(lambda y: y < output.shape[-1]):
            return LabelKind("unfit", f"the model's classes are 0 to {output.shape[-1] - 1}")
        if every(lambda y: y < 0):
            return LabelKind("none", "every label is negative, which means unlabelled")
        return LabelKind("indices")
    if shape != output.shape and (
        has_classes or shape not in (output.shape[:-1], (*output.shape, 1))
    ):
        return LabelKind(
            "unfit",
            f"a batch has labels of shape {list(shape)} and outputs of shape {list(output.shape)}",
        )
    if every(lambda y: (y == 0) | (y == 1)):
        is_one_hot = has_classes and every(lambda y: y.sum(-1) <= 1)
        return LabelKind("one-hot" if is_one_hot else "yes or no")
    is_smoothed = has_classes and task in _CLASSIFIERS and every(_is_distribution)
    return LabelKind("one-hot") if is_smoothed else targets


def _is_distribution(labels: Array) -> Any:
    return (labels >= 0).all() and np.allclose(labels.sum(-1), 1, atol=1e-3)
