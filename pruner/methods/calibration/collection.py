"""Collects the calibration statistics of a model's linear ops, in the order in which they run.

A linear op is a kernel that is applied as a matrix product. A *row* is one of its input vectors,
such as one token's. An op gets a reason in place of statistics if it cannot be calibrated, for
example because it is too wide or sees too few rows.
"""

from collections.abc import Collection, Iterable, Iterator

import tensorflow as tf

from pruner.data.runnable import Inputs
from pruner.methods.calibration.statistics import (
    DenseAndPruned,
    LayerStatistics,
    collect_statistics,
)
from pruner.methods.context import ENOUGH_PHOTOGRAPHS, CalibrationContext
from pruner.models.protocol import UNREACHED, ParallelOps, SequentialPass
from pruner.recipes.plan import BasePlan

MOST_FEATURES = 16_384
"""A layer's statistics grow with the square of its inputs: 1 GiB a matrix at this size."""

_FEWEST_ROWS, _MOST_FEATURES_A_ROW = 8, 64
_TOKENS_A_FEATURE = 2
"""With fewer tokens for each input of the widest layer, the fit overfits the samples."""


class StatisticsCollector:
    """Yields each kernel's name with its statistics, or with the reason why it has none.

    Kernels come in the model's order. The caller may substitute new values for one in the pass
    before it asks for the next, whose statistics then reflect that change.
    """

    def __init__(
        self,
        context: CalibrationContext[BasePlan],
        layer_pass: SequentialPass,
        stage: str,
        *,
        weighted: bool,
        readers: Collection[str] = (),
    ) -> None:
        """Prepare the pass. `stage` is its name in the progress display.

        With `weighted`, a backward pass is run first, and the error in each row and output is
        weighted by its effect on the model's output. For the kernels named in `readers`, that
        weighting is a full matrix over the outputs, and for the others it is diagonal.
        """
        self._context, self._pass, self._weighted = context, layer_pass, weighted
        if weighted:
            context.importance.measure(layer_pass, len(context.batches), readers, context.progress)
        context.progress.begin(stage)
        self._order, self._obstacles = affordable_ops(layer_pass)
        self._sizes = {info.name: info.size for info in context.plan.tensors}
        self._short_of_data: dict[str, str] = {}
        self._most_rows = 0
        self._is_text = _is_text(context.batches[0])
        self._photographs = context.photographs
        self._distinct_share = context.distinct_share  # Now, while nothing else reads the batches.

    def __iter__(self) -> Iterator[tuple[str, LayerStatistics | str]]:
        # These go first, so that the layers after them can make up for them.
        yield from self._obstacles.items()
        done = self._size_of(self._obstacles)
        total = done + self._size_of(op.kernel for ops in self._order for op in ops)
        for ops in self._order:
            size = self._size_of(op.kernel for op in ops)
            batches = self._with_progress(self._pass.observe(ops), done, size, total)
            importance = self._context.importance
            known = importance if self._weighted and importance.knows(ops) else None
            for statistics in collect_statistics(self._context, ops, batches, known):
                name = statistics.op.kernel
                self._most_rows = max(self._most_rows, statistics.moments.rows)
                if reason := _lack_of_data(statistics, self._distinct_share):
                    self._short_of_data[name] = reason
                yield name, reason or statistics
            done += size
            self._context.progress.update(done, total)
        self._context.progress.update(total, total)

    def warnings(self) -> list[str]:
        """Return a warning if most of the weights could not be calibrated, or not well."""
        reached = [op.kernel for ops in self._order for op in ops]
        if not reached:
            return ["no layer can be calibrated; all are pruned by magnitude"]
        if 2 * self._size_of(self._short_of_data) < self._size_of(reached):
            return [*self._warnings_of_few_tokens(), *self._warnings_of_few_photographs()]
        name, reason = next(iter(self._short_of_data.items()))
        return [
            f"the calibration data is too scarce or too uniform to fit on ({name}: {reason}), so "
            f"{len(self._short_of_data)} of {len(reached)} layers are pruned by magnitude; "
            "give a few hundred different samples"
        ]

    def _warnings_of_few_tokens(self) -> list[str]:
        tokens = round(self._most_rows * self._distinct_share)
        widest = max(ops[0].form.features for ops in self._order)
        if not self._is_text or tokens >= _TOKENS_A_FEATURE * widest:
            return []
        return [
            f"the calibration data has only {tokens:,} tokens to fit on, few for layers of "
            f"{widest:,} inputs; with {4 * _TOKENS_A_FEATURE * widest:,} or more, the model will "
            "keep more of its quality"
        ]

    def _warnings_of_few_photographs(self) -> list[str]:
        if not 0 < self._photographs < ENOUGH_PHOTOGRAPHS:
            return []
        return [
            f"the calibration data has only {self._photographs} images to fit on; with a few "
            "hundred, the model will keep more of its quality"
        ]

    def _with_progress(
        self, batches: DenseAndPruned, done: int, size: int, total: int
    ) -> DenseAndPruned:
        for number, batch in enumerate(batches, start=1):
            yield batch
            share = min(number / len(self._context.batches), 1)  # A model may split its batches.
            # Collecting is about half of a layer's work, and solving is the other half.
            self._context.progress.update(done + int(size * share) // 2, total)

    def _size_of(self, names: Iterable[str]) -> int:
        return sum(self._sizes[name] for name in names)


def affordable_ops(layer_pass: SequentialPass) -> tuple[list[ParallelOps], dict[str, str]]:
    """Return the ops whose statistics fit in memory, and why each other kernel has none."""
    order, obstacles = [], dict(layer_pass.obstacles)
    for ops in layer_pass.order:
        form = ops[0].form
        if form.groups * form.features**2 <= MOST_FEATURES**2:
            order.append(ops)
        else:
            reason = f"{form.groups * form.features:,} inputs are too many to calibrate"
            obstacles |= {op.kernel: reason for op in ops}
    return order, obstacles


def _is_text(batch: Inputs) -> bool:
    """Return whether a batch holds token ids: whole numbers of `[samples, tokens]`."""
    return any(x.dtype.kind in "iu" and x.ndim == 2 for x in tf.nest.flatten(batch))


def _lack_of_data(statistics: LayerStatistics, distinct_share: float) -> str | None:
    moments, features = statistics.moments, statistics.op.form.features
    rows = round(moments.rows * distinct_share)
    if not moments.rows:
        return UNREACHED
    if rows < max(_FEWEST_ROWS, features / _MOST_FEATURES_A_ROW):
        return f"it sees too few different rows, {rows} for {features:,} inputs"
    return "its input is the same for every sample" if moments.is_constant() else None
