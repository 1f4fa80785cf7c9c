"""Measures pruned models against a dense one, on the same samples."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing
from itertools import chain
from typing import Any

import numpy as np

from pruner.data import Samples
from pruner.data.runnable import HasOutputTasks, Inputs, Runnable, Task
from pruner.errors import PrunerError
from pruner.evaluation.bootstrap import Units
from pruner.evaluation.evidence import Doubt, backup_metric, doubt_about
from pruner.evaluation.metric_choice import MetricChoice, MetricOptions, choose_metric
from pruner.evaluation.metrics.base import Metric, Score
from pruner.evaluation.predictions import (
    Array,
    Predictions,
    is_numeric,
    padding_masks,
    with_decoder_tokens,
)
from pruner.evaluation.scaling import WrongScale, find_wrong_scale
from pruner.evaluation.scorer import Scorer
from pruner.evaluation.signatures import run_like, taking_inputs_of
from pruner.evaluation.timing import measure_speedup
from pruner.recipes.goals import Goal
from pruner.reporting.comparison import RUINOUS_DROP, Comparison, FurtherDrop, Speedup

_MIN_SAMPLES_TO_WARN = 16
"""With fewer samples, a sound model can score as low as guessing by bad luck."""
_CLEAR_DROP = 0.01
_CHECK_THE_DATA = "check that the data is scaled, encoded and labelled as in training"


class Evaluator:
    """Runs the dense model once, and then compares any number of pruned ones with it.

    The samples must stay open while it is used, and the dense model unchanged while it is timed.
    """

    def __init__(self, dense: Runnable, samples: Samples, metric: MetricChoice = None) -> None:
        self._dense, self._samples = dense, samples
        self._output_tasks = dense.output_tasks if isinstance(dense, HasOutputTasks) else {}
        self._units = Units.of(samples.count, samples.groups)
        self._shapes: list[list[tuple[int, ...]]] = []
        self._options: dict[Scorer, MetricOptions] = {}
        """The scorer of each output, with the metrics that it could have had."""
        self._checked: list[Scorer] = []
        """Those of them whose labels must suit the dense model."""
        self._further: dict[str, Scorer] = {}
        """By subject, the scorers of what the main metric does not show."""
        self._files = ExitStack()
        try:
            with np.errstate(all="ignore"):
                self._score_dense(metric)
        except BaseException:
            self.close()
            raise

    def check_evidence(self, goal: Goal | None = None, *other_samples: Samples | None) -> None:
        """Raise if these samples cannot show what pruning costs. Call it before any slow work.

        Samples that are scaled wrongly are always an error, and `other_samples` are checked for
        that too. A figure that means nothing is an error only if the goal limits the drop.
        """
        self._check_scale(filter(None, other_samples))
        if not goal or goal.max_drop is None:
            return
        for scorer, doubt in self._doubts():
            if doubt.forbids_goal:
                others = [n for n in self._options[scorer].suggestions() if n != scorer.metric.name]
                advice = f"set `evaluation.metric` to one that fits: {', '.join(others)}"
                raise PrunerError(
                    f"`goal.max_drop` cannot be checked: {doubt.message}; {_CHECK_THE_DATA}. "
                    f"If it is, {'leave those labels out' if scorer.output else advice}"
                )

    def compare(self, pruned: Runnable) -> Comparison:
        """Run `pruned` on the samples, and return its quality beside the dense model's."""
        main, further = self._main, self._further
        run = run_like(self._dense, pruned)
        with np.errstate(all="ignore"):
            (score, *others), first = self._scores([main, *further.values()], run)
            drop, interval = main.drop(score), main.drop_interval(score)
            further_drops = [
                FurtherDrop(
                    subject=subject,
                    metric=scorer.metric.name,
                    drop=scorer.drop(other),
                    is_other_output=scorer in self._options,
                )
                for (subject, scorer), other in zip(further.items(), others, strict=True)
            ]
        is_unchanged = np.array_equal(first, self._first_values)
        if interval and interval[0] == interval[1] and main.metric.counts_hits and not is_unchanged:
            # No resample differs, but a change in 3 of n samples could still have been missed.
            unseen = min(3 / main.dense.samples / (main.dense.value or 1), 1)
            interval = (drop - unseen if main.metric.uses_labels else drop, min(drop + unseen, 1))
        return Comparison(
            samples=main.dense.samples,
            metric=main.metric.name,
            dense=main.dense.value,
            pruned=score.value if math.isfinite(score.value) else main.metric.worst,
            drop=drop,
            drop_interval=interval,
            further_drops=tuple(further_drops),
        )

    def speedup(
        self, pruned: Runnable, seconds: float = 15, baseline: Runnable | None = None
    ) -> Speedup:
        """Time `pruned` on these samples, against `baseline` or else the dense model."""
        pruned = taking_inputs_of(self._dense, pruned)
        return measure_speedup(baseline or self._dense, pruned, self._samples.inputs, seconds)

    def warnings(self, comparison: Comparison) -> list[str]:
        """Return warnings if the dense model does little better than guessing, or hides damage."""
        messages = [
            f"{comparison.metric} does not show all that pruning cost: {further}"
            for further in comparison.further_drops
            if further.drop > max(RUINOUS_DROP, comparison.drop) and comparison.drop < RUINOUS_DROP
        ]
        return messages + [
            f"{doubt.message}; {_CHECK_THE_DATA}, or choose another metric"
            for scorer, doubt in self._doubts()
            if scorer.dense.samples >= _MIN_SAMPLES_TO_WARN
        ]

    def close(self) -> None:
        """Free what is kept of the dense model's outputs. The samples stay open."""
        self._files.close()

    def _score_dense(self, wanted: MetricChoice) -> None:
        batches = self._predictions(self._dense_run())
        first = next(batches)
        self._first_values = _some_values(first.output)
        self._main = self._scorer(choose_metric(wanted, self._dense.task, self._samples, first))
        if not callable(wanted):  # A function looks at every output itself.
            self._checked.append(self._main)
            self._options[self._main] = MetricOptions(self._dense.task, self._samples, first)
            self._add_other_outputs(
                first, checks_labels=not wanted or self._main.metric.uses_labels
            )
        _record_dense([self._main, *self._further.values()], chain([first], batches))
        self._check_dense_score()
        self._add_backup_metrics()
        self._further = {key: scorer for key, scorer in self._further.items() if scorer.has_figure}

    def _add_other_outputs(self, first: Predictions, checks_labels: bool) -> None:
        """Score each numeric output but the first by its default metric."""
        tasks: list[Task] = list(self._output_tasks.values()) if first.output_names else []
        for index, output in enumerate(first.outputs):
            if index and is_numeric(output):
                task = tasks[index] if tasks else "other"
                options = MetricOptions(task, self._samples, first, index)
                scorer = self._scorer(options.build(options.default()), index)
                self._further[options.name], self._options[scorer] = scorer, options
                if checks_labels and options.is_classifier:
                    options.check_labels()
                    self._checked.append(scorer)

    def _add_backup_metrics(self) -> None:
        """Give a second metric to each output that could be ruined and still keep its figure."""
        backups = {}
        for scorer, options in self._options.items():
            if scorer.has_figure and (backup := backup_metric(scorer, options)):
                subject = f"{backup[0]} ({options.name})" if scorer.output else backup[0]
                backups[subject] = self._scorer(backup[1], scorer.output or 0)
        if backups:
            _record_dense([*backups.values()], self._predictions(self._dense_run()))
        self._further |= backups

    def _doubts(self) -> Iterator[tuple[Scorer, Doubt]]:
        for scorer in self._checked:
            data = f"the {self._samples.purpose} data"
            data = f"{data} of {self._options[scorer].name}" if scorer.output else data
            if scorer.has_figure and (doubt := doubt_about(scorer, data)):
                yield scorer, doubt

    def _dense_run(self) -> Callable[[Inputs], list[Array]]:
        return run_like(self._dense, self._dense)

    def _scorer(self, metric: Metric, output: int | None = None) -> Scorer:
        return self._files.enter_context(closing(Scorer(metric, self._units, output)))

    def _check_dense_score(self) -> None:
        name, data = self._main.metric.name, f"the {self._samples.purpose} data"
        if not self._main.dense.samples:
            needs = "a group with two rows that differ" if name == "ndcg" else "a label"
            needs = "a second token that counts" if name == "perplexity" else needs
            raise PrunerError(f"{data} holds nothing for {name} to score, which needs {needs}")
        if not math.isfinite(self._main.dense.value):
            raise PrunerError(
                f"the dense model's {name} is NaN or infinite on {data}; check how that is scaled"
            )

    def _check_scale(self, other_samples: Iterable[Samples]) -> None:
        fault = find_wrong_scale(self._dense, self._samples)
        if fault and self._labels_favour_given_scale(fault):
            return
        for samples in other_samples:
            fault = fault or find_wrong_scale(self._dense, samples)
        if fault:
            raise PrunerError(fault.message)

    def _labels_favour_given_scale(self, fault: WrongScale) -> bool:
        """Return whether the dense model does worse on the samples once they are "corrected".

        A head that was trained on a frozen base can have learned another scale than the base's.
        """
        if not self._main.metric.uses_labels:
            return False
        run = self._dense_run()
        with np.errstate(all="ignore"):
            (score,), _ = self._scores([self._main], lambda x: run(fault.corrected(x)))
            return (self._main.drop_interval(score) or (0, 0))[0] > _CLEAR_DROP

    def _scores(
        self, scorers: Sequence[Scorer], run: Callable[[Inputs], list[Array]]
    ) -> tuple[list[Score], Array]:
        """Return each scorer's result for a model, and some of the model's first output values."""
        rows: list[list[Any]] = [[] for _ in scorers]
        for index, predictions in enumerate(self._predictions(run)):
            if index == 0:
                first_values = _some_values(predictions.output)
            for scorer, collected in zip(scorers, rows, strict=True):
                collected.append(scorer.rows(index, predictions))
        return list(map(Scorer.score, scorers, rows)), first_values

    def _predictions(self, run: Callable[[Inputs], list[Array]]) -> Iterator[Predictions]:
        spec = self._dense.input_spec
        for index, given in enumerate(self._samples):
            batch = with_decoder_tokens(given, spec)
            outputs = run(batch.inputs)
            shapes = [output.shape for output in outputs]
            if index == len(self._shapes):
                self._shapes.append(shapes)
            if shapes != self._shapes[index]:
                raise PrunerError(
                    f"the models cannot be compared: for one batch, the dense one's outputs have "
                    f"the shapes {self._shapes[index]}, and the pruned one's {shapes}"
                )
            names = list(self._output_tasks) if len(self._output_tasks) == len(outputs) else []
            yield Predictions(batch, outputs, padding_masks(batch.inputs, spec, outputs), names)


def check_scale(model: Runnable, samples: Samples) -> None:
    """Refuse wrongly scaled samples, unless their labels show that the model does better so."""
    if find_wrong_scale(model, samples):
        with closing(Evaluator(model, samples)) as evaluator:
            evaluator.check_evidence()


def _record_dense(scorers: Sequence[Scorer], batches: Iterable[Predictions]) -> None:
    for predictions in batches:
        for scorer in scorers:
            scorer.record_dense(predictions)
    for scorer in scorers:
        scorer.score_dense()


def _some_values(output: Array) -> Array:
    """Return enough values to tell whether another model computes the very same output."""
    return np.asarray(output.flat[:: max(output.size // 4096, 1)])
