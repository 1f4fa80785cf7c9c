"""Works out what an output's labels are: classes, yes or no, numbers to predict, or a mistake."""

from collections.abc import Callable, Iterable
from typing import Any, Literal, NamedTuple

import numpy as np

from pruner.data.runnable import BINARY_TASKS, CLASS_TASKS, Task
from pruner.evaluation.predictions import Array, is_numeric, main_labels

_EveryLabel = Callable[[Callable[[Array], Any]], bool]
"""Returns whether a test holds for all labels of all batches."""


class LabelKind(NamedTuple):
    kind: Literal["indices", "one-hot", "yes or no", "tokens", "targets", "unfit", "none"]
    problem: str = ""
    """Why these labels give no accuracy, or "" if they do."""


_TARGETS = LabelKind("targets", "the labels are not classes")
_ALL_NEGATIVE = LabelKind("none", "every label is negative, which means unlabelled")


def label_kind(
    labels: Callable[[], Iterable[Any]], task: Task, output: Array, expects_classes: bool
) -> LabelKind:
    """Classify the labels of one output.

    Args:
        labels: Returns an iterator over each batch's labels, which are None if there are none.
        task: What the output holds.
        output: The dense model's output for the first batch.
        expects_classes: The user asked for a metric of classes, such as accuracy.
    """
    first = next(iter(labels()))
    if first is None:
        return LabelKind("none", "the data has no labels")
    if isinstance(first, dict) and len(first) > 1:
        return LabelKind("targets", "the labels are a dict, which only a function can score")
    if not is_numeric(main_labels(first)):
        return LabelKind("unfit", "the labels are not numbers")

    def every(test: Callable[[Array], Any]) -> bool:
        return all(np.all(test(main_labels(batch).astype(float))) for batch in labels())

    shape, rows = main_labels(first).shape, output.shape[:-1]
    has_classes = output.ndim > 1 and output.shape[-1] > 1
    if has_classes and shape in (rows, (*rows, 1)):
        return _kind_of_indices(every, task, output.shape[-1])
    if shape != output.shape and (has_classes or shape not in (rows, (*output.shape, 1))):
        return LabelKind(
            "unfit",
            f"a batch has labels of shape {list(shape)} and outputs of shape {list(output.shape)}",
        )
    says_yes_or_no = task in BINARY_TASKS or (task in CLASS_TASKS and not has_classes)
    is_classifier = expects_classes or says_yes_or_no or task in CLASS_TASKS
    # For a regression, -1 is a target like any other.
    if every(lambda y: (y == 0) | (y == 1) | (is_classifier & (y < 0) & (y == y.round()))):
        if every(lambda y: y < 0):
            return _ALL_NEGATIVE
        if not has_classes and every(lambda y: abs(y) == 1) and not every(lambda y: y == 1):
            return LabelKind("unfit", "a negative label means unlabelled, so write no as 0, not -1")
        is_one_hot = has_classes and not says_yes_or_no and every(lambda y: y.sum(-1) <= 1)
        return LabelKind("one-hot" if is_one_hot else "yes or no")
    if says_yes_or_no and not every(lambda y: y <= 1):
        return LabelKind("unfit", "each output says yes or no, so its label must be 0 or 1")
    is_smoothed = has_classes and task in CLASS_TASKS and every(_is_distribution)
    return LabelKind("one-hot") if is_smoothed else _TARGETS


def threshold(task: Task, output: Array) -> float:
    """Return the value above which an output means yes: 0.5 for a probability, 0 for a logit."""
    if task in (*CLASS_TASKS, *BINARY_TASKS):
        return 0.5 if task.endswith("probabilities") else 0.0
    # A regression on labels of 0 and 1 overshoots them a little, and logits range far more widely.
    low, high = output.min(), output.max()
    return 0.5 if (low >= 0 and high <= 1) or -0.5 < low < 0.5 < high < 1.5 else 0.0


def _kind_of_indices(every: _EveryLabel, task: Task, classes: int) -> LabelKind:
    if not every(lambda y: y == y.round()):
        return LabelKind("unfit", "class indices must be whole numbers")
    if not every(lambda y: y < classes):
        return LabelKind("unfit", f"the model's classes are 0 to {classes - 1}")
    if every(lambda y: y < 0):
        return _ALL_NEGATIVE
    return LabelKind("tokens" if task == "language" else "indices")


def _is_distribution(labels: Array) -> Any:
    """Return which rows are probabilities that sum to one, or mark a sample with no label."""
    is_unlabelled = (labels < 0).all(-1) | ~labels.any(-1)
    return is_unlabelled | ((labels >= 0).all(-1) & np.isclose(labels.sum(-1), 1, atol=1e-3))
