"""Scores the units that structured pruning may remove, and refits the kernels that consume them.

A unit is a neuron, a channel or an attention head, and a `Group` is a set of units of which any may
be removed. A *reader* of a group is a kernel that takes those units as input, as the second layer
of an MLP takes the hidden neurons.

A kernel is viewed as matrices of `[groups, features, outputs]`. The first axis is that of a grouped
convolution, is usually 1, and has nothing to do with a `Group`. Each unit supplies some of the
input features: one for a neuron, one for each position of the window for a convolution's channel,
and as many as the head size for a head.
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
"""The groups that one kernel reads, each with the `Cut` that says which indices are its units."""

Costs = dict[Group, NDArray[np.float64]]
"""For each group, an array of `[units]` with the error that removing each unit adds.

The error is the squared error of the reader's output, summed over the calibration data. Where
gradients are known, it is weighted by its effect on the model's output.
"""


def readers_of(groups: Iterable[Group], gone: Collection[str] = ()) -> dict[str, Reads]:
    """Map the name of each kernel that reads any of `groups` to the groups that it reads.

    `gone` names kernels to leave out, such as those of dropped layers.
    """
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
        """Remove units greedily until `keep` are left, and return the error that each one added.

        Each error assumes that the remaining weights are refitted. The units that are left have an
        infinite cost. `noise` is the fraction of the output's variance that a fit is expected to
        miss, and a larger value gives a stronger ridge penalty. No weight is changed.
        """
        groups = list(dict.fromkeys(group for group, _ in self._reads))
        stops = np.cumsum([group.width for group in groups])
        starts = {group: stop - group.width for group, stop in zip(groups, stops, strict=True)}
        problem = LeastSquares.damped(self._moments, self._dense, noise)
        owners, metric = self._owners(starts), self._statistics.metric
        costs = removal_costs(problem, owners, stops[-1], metric, keep) * self._moments.count
        return dict(zip(groups, np.split(costs, stops[:-1]), strict=True))

    def refit(self, kept: KeptUnits) -> tuple[dict[str, tf.Tensor], float | None]:
        """Refit the kernel by ridge regression, to give the dense output from the kept units.

        `kept` holds True for each unit that stays. Returns the new kernel and any refitted bias by
        name, and the relative L2 error of the layer's output, or None if that output is all zero.
        The kernel keeps its full shape, with zeros for the removed units.
        """
        alive = self._kept_features(kept)
        moments, dense, rows = self._moments, self._dense, np.flatnonzero(alive)
        fitted = LeastSquares.damped(moments, dense).solve(rows)
        # Fit again, with a ridge penalty that follows from the error of the first fit.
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
        """Return the error, on the scale of `costs`, if the removed units are only set to zero."""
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
