"""Measures pruned models against a dense one, on the same samples."""

import math
from collections.abc import Callable, Iterator
from contextlib import closing
from itertools import chain

import numpy as np

from pruner.data import Samples
from pruner.data.batches import Batch
from pruner.data.request import MASK, TOKENS
from pruner.data.runnable import Runnable
from pruner.errors import PrunerError
from pruner.evaluation.metric_choice import MetricChoice, choose_metric
from pruner.evaluation.metrics import Accuracy, Array, Custom, Error, Perplexity, is_numeric
from pruner.evaluation.timing import measure_speedup
from pruner.reporting.comparison import WORST, Comparison, Speedup

_NOTABLE_ERROR = 0.1
_MIN_SAMPLES_TO_WARN = 16
"""With fewer samples, a sound model can score as low as guessing by bad luck."""


class Evaluator:
    """Runs the dense model once, and then compares any number of pruned ones with it.

    The samples must stay open while it is used, and the dense model unchanged while it is timed.
    """

    def __init__(self, dense: Runnable, samples: Samples, metric: MetricChoice = None) -> None:
        self._dense, self._samples = dense, samples
        self._shapes: list[list[tuple[int, ...]]] = []
        runs = self._runs(dense)
        first = next(runs)
        self._has_side_outputs = any(map(is_numeric, first[1][1:]))
        self._metric = choose_metric(metric, dense.task, samples, first[1][0])
        with np.errstate(all="ignore"):
            self._dense_score = self._metric.score_dense(chain([first], runs))
        if not math.isfinite(self._dense_score):
            self.close()
            raise PrunerError(
                f"the dense model's {self._metric.name} is NaN or infinite on the "
                f"{samples.purpose} data; check how that is scaled"
            )

    def compare(self, pruned: Runnable) -> Comparison:
        with np.errstate(all="ignore"):
            score = self._metric.score(self._runs(pruned))
        is_finite = math.isfinite(score)
        return Comparison(
            samples=self._samples.count,
            metric=self._metric.name,
            dense=self._dense_score,
            pruned=score if is_finite else self._metric.worst,
            drop=min(self._metric.drop(self._dense_score, score), WORST) if is_finite else WORST,
        )

    def speedup(self, pruned: Runnable, seconds: float = 15) -> Speedup:
        """Time `pruned` against the dense model on these samples."""
        return measure_speedup(self._dense, pruned, self._samples.inputs, seconds)

    def warnings(self, comparison: Comparison) -> list[str]:
        """Return a warning if the dense model itself does little better than guessing."""
        width = (self._shapes[0][0] or (1,))[-1]
        if isinstance(self._metric, Accuracy) and comparison.samples >= _MIN_SAMPLES_TO_WARN:
            chance = 1 / self._metric.choices(width)
            if comparison.dense < chance + (1 - chance) / 5:
                return [
                    self._guessing_warning(
                        f"accuracy is only {comparison.dense:.1%}", f"{chance:.1%}"
                    )
                ]
        if isinstance(self._metric, Perplexity) and comparison.dense > width / 2:
            return [self._guessing_warning(f"perplexity is {comparison.dense:,.0f}", f"{width:,}")]
        return []

    def side_warnings(self, pruned: Callable[[], Runnable]) -> list[str]:
        """Return a warning if an output that the metric ignores has changed much."""
        if not self._has_side_outputs or isinstance(self._metric, Error | Custom):
            return []
        with closing(Error()) as error, np.errstate(all="ignore"):
            error.score_dense((batch, outputs[1:]) for batch, outputs in self._runs(self._dense))
            worst = error.score((batch, outputs[1:]) for batch, outputs in self._runs(pruned()))
        if worst <= _NOTABLE_ERROR:
            return []
        return [
            f"{self._metric.name} is that of the model's first output, and another has a relative "
            f"error of {worst:.2g}; the metric `error` judges them all"
        ]

    def close(self) -> None:
        """Free what is kept of the dense model's outputs. The samples stay open."""
        self._metric.close()

    def _guessing_warning(self, result: str, chance: str) -> str:
        return (
            f"the dense model's own {result} on the {self._samples.purpose} data, where guessing "
            f"gives {chance}; check that the data is scaled, encoded and labelled as in training"
        )

    def _runs(self, model: Runnable) -> Iterator[tuple[Batch, list[Array]]]:
        for index, batch in enumerate(self._samples):
            outputs = model.run(batch.inputs)
            shapes = [output.shape for output in outputs]
            if index == len(self._shapes):
                self._shapes.append(shapes)
            if shapes != self._shapes[index]:
                raise PrunerError(
                    f"the models cannot be compared: for one batch, the dense one's outputs have "
                    f"the shapes {self._shapes[index]}, and the pruned one's {shapes}"
                )
            yield self._with_padding_marked(batch, outputs[0]), outputs

    def _with_padding_marked(self, batch: Batch, output: Array) -> Batch:
        find = self._dense.input_spec.real_positions
        if find is None or output.ndim < 3 or (real := find(batch.inputs)) is None:
            return batch
        inputs = batch.inputs if isinstance(batch.inputs, dict) else {TOKENS: batch.inputs}
        return batch._replace(inputs={**inputs, MASK: real})
