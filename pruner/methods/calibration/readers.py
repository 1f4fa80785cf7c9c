"""The layers that read a group's units: what each unit is worth to them, and their refit."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from pruner.methods.calibration.elimination import removal_costs
from pruner.methods.calibration.numbers import narrowed, widened
from pruner.methods.calibration.observation import Observed
from pruner.methods.calibration.solver import LeastSquares
from pruner.methods.calibration.statistics import Moments
from pruner.models.linear import LinearForm
from pruner.weights.groups import Cut, Group, Indices, KeptUnits

Reads = Sequence[tuple[Group, Cut]]
"""The groups that one kernel reads, and where."""

Costs = dict[Group, NDArray[np.float64]]
"""For each unit of some groups, the relative squared error that its removal adds."""


def readers_of(groups: Iterable[Group]) -> dict[str, Reads]:
    readers: dict[str, list[tuple[Group, Cut]]] = {}
    for group in groups:
        for cut in group.cuts_that("reads"):
            readers.setdefault(cut.tensor, []).append((group, cut))
    return dict(readers)


@dataclass(frozen=True)
class Reader:
    """A kernel that reads units which may go, with what it sees of the samples."""

    kernel: tf.Tensor
    form: LinearForm
    reads: Reads
    observed: Observed
    has_free_bias: bool

    def costs(self, keep: int = 0) -> Costs:
        """Remove the units of all its groups but for `keep`, and return what each one cost."""
        groups = list(dict.fromkeys(group for group, _ in self.reads))
        stops = np.cumsum([group.width for group in groups])
        starts = {group: stop - group.width for group, stop in zip(groups, stops, strict=True)}
        problem = LeastSquares.damped(self._moments(), self._dense())
        costs = removal_costs(problem, self._owners(starts), stops[-1], self.observed.gain, keep)
        costs /= self.observed.mean_energy()
        return dict(zip(groups, np.split(costs, stops[:-1]), strict=True))

    def refit(self, kept: KeptUnits) -> tf.Tensor:
        """The kernel that comes nearest to the dense output without reading any removed unit."""
        alive = np.ones(self.form.features, bool)
        for group, cut in (pair for pair in self.reads if pair[0] in kept):
            owners = self._row_owners(cut)
            alive &= (owners < 0) | kept[group][owners]
        moments, dense, rows = self._moments(), self._dense(), np.flatnonzero(alive)
        matrices = LeastSquares.damped(moments, dense).solve(rows)
        # A second fit, damped by what the first could not explain.
        matrices = LeastSquares.damped(moments, dense, moments.unexplained(matrices)).solve(rows)
        plain, gain = tf.where(alive[:, None], dense, 0), self.observed.gain
        if not moments.unexplained_sum(matrices, gain) <= moments.unexplained_sum(plain, gain):
            matrices = plain
        return narrowed(self.form.kernel(matrices, self.kernel), self.kernel.dtype)

    def _moments(self) -> Moments:
        return self.observed.for_fit(self.has_free_bias)

    def _dense(self) -> tf.Tensor:
        return self.form.matrices(widened(self.kernel))

    def _owners(self, starts: Mapping[Group, int]) -> Indices:
        """The unit of each row, with the groups' units numbered on from their `starts`."""
        owners = np.full(self.form.features, -1)
        for group, cut in self.reads:
            own = self._row_owners(cut)
            owners = np.where(own >= 0, own + starts[group], owners)
        return owners

    def _row_owners(self, cut: Cut) -> Indices:
        along_axis = cut.owners.reshape([-1] + [1] * (self.kernel.ndim - cut.axis - 1))
        of_each_weight = tf.broadcast_to(along_axis.astype(np.int32), self.kernel.shape)
        return np.asarray(self.form.matrices(of_each_weight)[0, :, 0], np.intp)
