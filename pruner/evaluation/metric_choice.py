"""Chooses the metric that fits an output and its labels, or says why a wanted one does not."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from pruner.data import Samples
from pruner.data.runnable import BINARY_TASKS, CLASS_TASKS, Task
from pruner.errors import PrunerError
from pruner.evaluation.label_kinds import LabelKind, label_kind, threshold
from pruner.evaluation.metrics.base import Metric
from pruner.evaluation.metrics.classification import F1, Accuracy
from pruner.evaluation.metrics.custom import Custom
from pruner.evaluation.metrics.decisions import DecisionReader
from pruner.evaluation.metrics.perplexity import Perplexity
from pruner.evaluation.metrics.ranking import Ndcg, Spearman
from pruner.evaluation.metrics.similarity import Cosine, Error
from pruner.evaluation.predictions import Predictions, is_numeric
from pruner.recipes.data import METRICS
from pruner.recipes.validation import choose

MetricChoice = str | Callable[[Any, Any], Any] | None
"""A metric's name, a function of outputs and labels, or None for the default."""


def checked_metric(wanted: MetricChoice) -> MetricChoice:
    """Refuse a name that is no metric's."""
    if wanted is None or callable(wanted):
        return wanted
    try:
        return choose(wanted, METRICS)
    except ValueError as error:
        raise PrunerError(f"metric: {error}") from None


def choose_metric(wanted: MetricChoice, task: Task, samples: Samples, first: Predictions) -> Metric:
    """Return the metric of the main output. `first` is the dense model's first batch."""
    if callable(wanted):
        return Custom(wanted)
    if not is_numeric(first.output):
        raise PrunerError("the model's first output is text, so only a function can be its metric")
    name = checked_metric(wanted)
    options = MetricOptions(task, samples, first, expects_classes=name in ("accuracy", "f1"))
    if name is None:
        options.check_labels()
    name = str(name or options.default())
    if obstacle := options.obstacle(name):
        raise PrunerError(f"the metric {name} does not fit: {obstacle}")
    return options.build(name)


class MetricOptions:
    """The built-in metrics, as they apply to one output of a model and to its labels."""

    def __init__(
        self,
        task: Task,
        samples: Samples,
        first: Predictions,
        index: int = 0,
        expects_classes: bool = False,
    ) -> None:
        """`first` is the dense model's first batch, and `index` chooses among its outputs."""

        def labels() -> Iterator[Any]:
            for batch in samples.labels or [None]:
                yield first.labels_of_output(batch, index)

        self._task, self._samples, self._first = task, samples, first.of_output(index)
        self._output = output = first.outputs[index]
        self._width = output.shape[-1] if output.ndim > 1 else 1
        names, given = first.output_names, first.batch.labels
        self.name = f"output {names[index] if names else index + 1}" if index else "the model"
        self.labels = label_kind(labels, task, output, expects_classes)
        if isinstance(given, dict) and len(names) > 1 and (unknown := given.keys() - {*names}):
            self.labels = LabelKind("unfit", f"{min(unknown)!r} is none of the outputs {names}")

    def check_labels(self) -> None:
        """Refuse an evaluation's labels if the default metric needs them and they do not fit."""
        if self._task == "language":
            are_wrong = self._has_unfit_token_labels
        else:
            is_scored = self._task != "embedding" and not self._ranks_groups
            are_wrong = self.labels.kind == "unfit" and is_scored
        if are_wrong and self._samples.purpose == "evaluation":
            raise PrunerError(
                f"the evaluation's labels do not fit {self.name}: {self.labels.problem}; "
                "correct them, leave them out, or choose another metric"
            )

    def default(self) -> str:
        if not self._output.ndim:
            return "error"
        if self._task == "language":
            return "agreement" if self._has_unfit_token_labels else "perplexity"
        if self._task == "embedding":
            return "error" if self._width == 1 else "cosine"
        if self._ranks_groups:
            return "ndcg"
        if not self.labels.problem:
            return "accuracy"
        return "agreement" if self.is_classifier and self.labels.kind != "targets" else "error"

    def suggestions(self) -> list[str]:
        """Return the names of the metrics that fit, without those that would say little."""
        makes_decisions = self.is_classifier or self._task == "language"
        useless = {"cosine": self._task != "embedding", "agreement": not makes_decisions}
        return [name for name in METRICS if not (useless.get(name) or self.obstacle(name))]

    def obstacle(self, name: str) -> str:
        """Return why the metric does not fit, or "" if it does."""
        if name in ("accuracy", "f1"):
            return self.labels.problem
        if name in ("ndcg", "spearman"):
            return self._ranking_obstacle(name)
        if name == "perplexity" and self._task == "language":
            return self.labels.problem if self._has_unfit_token_labels else ""
        if name == "perplexity" and (self.labels.kind != "indices" or self._output.ndim < 3):
            return "it needs a causal language model, or the next tokens as labels"
        if name == "agreement" and self._task == "embedding":
            return "the model gives embeddings, not classes; use cosine"
        if name == "cosine" and self._width == 1:
            return "the model gives single numbers, not vectors; use error"
        return ""

    def build(self, name: str) -> Metric:
        """Return the metric, which must have no obstacle."""
        task, has_labels = self._task, self.labels.kind != "none"
        if name in ("accuracy", "f1", "agreement"):
            reader = self.decision_reader(uses_labels=name != "agreement")
            return (F1 if name == "f1" else Accuracy)(reader)
        if name == "perplexity":
            return Perplexity(self._width, task == "language", task == "probabilities")
        if name == "ndcg":
            return Ndcg(task, has_labels, np.concatenate(list(self._samples.groups or ())))
        if name == "spearman":
            return Spearman(task, has_labels)
        return Cosine() if name == "cosine" else Error()

    @property
    def is_classifier(self) -> bool:
        return self._task in (*CLASS_TASKS, *BINARY_TASKS)

    @property
    def says_yes_or_no(self) -> bool:
        return self._task in BINARY_TASKS

    @property
    def _ranks_groups(self) -> bool:
        return not self._ranking_obstacle("ndcg")

    @property
    def _has_unfit_token_labels(self) -> bool:
        """A language model ignores labels of another shape than its tokens, such as classes."""
        return self.labels.kind == "unfit" and self._first.labels.shape == self._output.shape[:-1]

    def _ranking_obstacle(self, name: str) -> str:
        size = self._first.batch.size
        has_two_classes = self._output.shape == (size, 2) and self._task in (*CLASS_TASKS, "other")
        if self._output.size != size and not has_two_classes:
            return "it needs a model that gives each sample one score, or two classes"
        if name == "ndcg" and self._samples.groups is None:
            return "the data does not say which rows belong to one query; name its `group` column"
        if self.labels.kind == "none":
            return ""
        labels = self._first.labels
        is_fit = is_numeric(labels) and labels.size == size
        return "" if is_fit else "it needs one number as the label of each sample"

    def decision_reader(self, uses_labels: bool) -> DecisionReader:
        kind = self.labels.kind if uses_labels else "none"
        says_yes_or_no = kind == "yes or no" or (
            kind == "none" and (self._width == 1 or self.says_yes_or_no)
        )
        return DecisionReader(
            threshold(self._task, self._output) if says_yes_or_no else None,
            uses_labels,
            labels_are_one_hot=kind == "one-hot",
            labels_are_tokens=kind == "tokens",
        )
