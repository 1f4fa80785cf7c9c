"""The kernels that take a group's units as input: what each unit is worth, and their refit.

A kernel is viewed as `[groups, features, outputs]`. Each unit of a group owns some of the
features: one for a neuron, a window's worth for a channel, and a head's size for a head.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from pruner.methods.calibration.bias import free_bias, refitted_bias
from pruner.methods.calibration.dtypes import narrowed, widened
from pruner.methods.calibration.elimination import removal_costs
from pruner.methods.calibration.solver import USUAL_NOISE, LeastSquares, noise_after
from pruner.methods.calibration.statistics import LayerStatistics
from pruner.methods.context import Context
from pruner.recipes.plan import BasePlan
from pruner.weights.groups import Cut, Group, Indices, KeptUnits

Reads = Sequence[tuple[Group, Cut]]
"""The groups that one kernel reads, each with the place of its units in that kernel."""

Costs = dict[Group, NDArray[np.float64]]
"""For each unit of some groups, the error that its removal adds, by its reader's metric."""


def readers_of(groups: Iterable[Group], gone: Collection[str] = ()) -> dict[str, Reads]:
    """Return, by name, each kernel that reads any of `groups` and is not among those `gone`."""
    readers: dict[str, list[tuple[Group, Cut]]] = {}
    for group in groups:
        for cut in group.cuts_that("reads"):
            readers.setdefault(cut.tensor, []).append((group, cut))
    return {name: reads for name, reads in readers.items() if name not in gone}


class Reader:
    """A kernel that reads units which may be cut, with its statistics on the samples."""

    def __init__(
        self, context: Context[BasePlan], statistics: LayerStatistics, reads: Reads
    ) -> None:
        self._context, self._statistics, self._reads = context, statistics, reads
        self.name, self.is_weighted = statistics.op.kernel, statistics.is_weighted
        self._form, self._kernel = statistics.op.form, context.tensor(statistics.op.kernel)
        self._dense = self._form.matrices(widened(self._kernel))
        self._moments = statistics.for_fit(free_bias(context.plan, statistics.op) is not None)

    def costs(self, keep: int = 0, noise: float = USUAL_NOISE) -> Costs:
        """Remove units greedily until `keep` are left, and return what each one cost.

        The units that are left have an infinite cost. `noise` sets the damping.
        """
        groups = list(dict.fromkeys(group for group, _ in self._reads))
        stops = np.cumsum([group.width for group in groups])
        starts = {group: stop - group.width for group, stop in zip(groups, stops, strict=True)}
        problem = LeastSquares.damped(self._moments, self._dense, noise)
        owners, metric = self._owners(starts), self._statistics.metric
        costs = removal_costs(problem, owners, stops[-1], metric, keep) * self._moments.count
        return dict(zip(groups, np.split(costs, stops[:-1]), strict=True))

    def refit(self, kept: KeptUnits) -> tuple[dict[str, tf.Tensor], float | None]:
        """Fit the dense output from the kept units alone.

        Returns the new kernel and bias by name, and the relative error of the layer's output.
        """
        alive = self._kept_features(kept)
        moments, dense, rows = self._moments, self._dense, np.flatnonzero(alive)
        fitted = LeastSquares.damped(moments, dense).solve(rows)
        # A second fit, damped by as much as the first could not explain.
        fitted = LeastSquares.damped(moments, dense, noise_after(moments, fitted)).solve(rows)
        plain, scales = tf.where(alive[:, None], dense, 0), self._statistics.metric.scales
        if not moments.unexplained_sum(fitted, scales) <= moments.unexplained_sum(plain, scales):
            fitted = plain
        kernel = narrowed(self._form.kernel(fitted, self._kernel), self._kernel.dtype)
        stored = self._form.matrices(widened(kernel))
        bias, shift = refitted_bias(self._context, self._statistics, stored)
        error = self._statistics.relative_error(stored, shift)
        return {self._statistics.op.kernel: kernel, **bias}, error

    def cost_without_refit(self, kept: KeptUnits) -> float:
        """Return the error, on the scale of `costs`, if the other units are only silenced."""
        plain = tf.where(self._kept_features(kept)[:, None], self._dense, 0)
        return self._statistics.cost_of(plain)

    def _kept_features(self, kept: KeptUnits) -> NDArray[np.bool_]:
        alive = np.ones(self._form.features, bool)
        for group, cut in (pair for pair in self._reads if pair[0] in kept):
            owners = self._feature_owners(cut)
            alive &= (owners < 0) | kept[group][owners]
        return alive

    def _owners(self, starts: Mapping[Group, int]) -> Indices:
        """Return each feature's unit, or -1. Each group's units are numbered from its start."""
        owners = np.full(self._form.features, -1)
        for group, cut in self._reads:
            units = self._feature_owners(cut)
            owners = np.where(units >= 0, units + starts[group], owners)
        return owners

    def _feature_owners(self, cut: Cut) -> Indices:
        along_axis = cut.owners.reshape([-1] + [1] * (self._kernel.ndim - cut.axis - 1))
        of_each_weight = tf.broadcast_to(along_axis.astype(np.int32), self._kernel.shape)
        return np.asarray(self._form.matrices(of_each_weight)[0, :, 0], np.intp)
