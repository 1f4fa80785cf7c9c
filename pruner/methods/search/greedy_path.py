"""Orders all layers' possible cuts by their cost for what they save, and searches that order."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

_LEAST_MOVE = 0.25  # of the bracket, so that a bent curve cannot stall the interpolation


@dataclass(frozen=True)
class CostCurve:
    """The amounts that one layer can lose. Each array has a total for each amount, from 0 up."""

    savings: NDArray[np.float64]
    """In weights or in multiplications."""
    costs: NDArray[np.float64]
    """The estimated error in the model's output."""


class GreedyPath:
    """Each step takes one curve to its next amount: the one with least cost for its saving.

    Step 0 is the dense model, and at `last_step` every curve is at its largest amount.
    """

    def __init__(self, curves: Sequence[CostCurve]) -> None:
        self._curves = len(curves)
        gains = [np.diff(curve.savings) for curve in curves]
        # A curve's amounts come in order, so none can be cheaper than one before it.
        prices = [
            np.maximum.accumulate(np.diff(curve.costs) / gain)
            for curve, gain in zip(curves, gains, strict=True)
        ]
        order = np.argsort(np.concatenate([[], *prices]), kind="stable")
        self._curve_of_step = np.repeat(np.arange(len(curves)), list(map(len, gains)) or 0)[order]
        self.savings = np.cumsum([0, *np.concatenate([[], *gains])[order]])

    @property
    def last_step(self) -> int:
        return len(self._curve_of_step)

    def amounts(self, step: int) -> list[int]:
        """Return the index of each curve's amount after `step` steps."""
        return list(np.bincount(self._curve_of_step[:step], minlength=self._curves))

    def first_step_within(
        self,
        limit: float,
        measure: Callable[[int], float],
        known: dict[int, float],
        tries: int,
        tolerance: float,
    ) -> int:
        """Find the first step at which a falling quantity, such as time or size, is within `limit`.

        `known` holds its values at the first and the last step, and gains each new measurement. A
        value up to `tolerance` below the limit is near enough. After `tries` measurements, the step
        is interpolated between the nearest ones.
        """
        while True:
            within = [step for step, value in known.items() if value <= limit]
            high = min(within, default=self.last_step)
            low = max((step for step in known if step < high), default=high)
            if high - low <= 1 or known[high] >= limit * (1 - tolerance):
                return high
            share = (known[low] - limit * (1 - tolerance / 2)) / (known[low] - known[high])
            step = self._step_between(low, high, share)
            if not tries:
                return step
            known[step], tries = measure(step), tries - 1

    def last_step_within(self, limit: float, measure: Callable[[int], float], tries: int) -> None:
        """Measure steps ever nearer to the last at which a rising quantity is within `limit`.

        The quantity is taken to be 0 at step 0, and to grow with the square of the savings. If
        no try is within the limit, one more is made at a far earlier step.
        """
        known, low, high = {0: 0.0}, 0, self.last_step + 1
        while tries and high - low > 1:
            start, goal, stop = np.sqrt(np.maximum([known[low], limit, known.get(high, 0)], 0))
            share = (goal - start) / (stop - start) if high in known else 0.5
            step = self._step_between(low, high, np.clip(share, _LEAST_MOVE, 1 - _LEAST_MOVE))
            known[step], tries = measure(step), tries - 1
            low, high = (step, high) if known[step] <= limit else (low, step)
        if low == 0 and high > 1:
            measure(max(high // 8, 1))

    def interpolate(self, known: dict[int, float], step: int) -> float:
        """Estimate a quantity at `step` from its `known` values, as linear in the savings."""
        steps = sorted(known)
        return float(np.interp(self.savings[step], self.savings[steps], [known[s] for s in steps]))

    def _step_between(self, low: int, high: int, share: float) -> int:
        """Return the step strictly between two others that gains `share` of their difference."""
        start, stop = self.savings[low], self.savings[min(high, self.last_step)]
        step = np.searchsorted(self.savings, start + share * (stop - start))
        return int(np.clip(step, low + 1, high - 1))
