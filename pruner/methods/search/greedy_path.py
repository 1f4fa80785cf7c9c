"""Lines up the amounts of many layers from mild to harsh, and looks for a rung on that line."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

_LEAST_STEP = 0.15  # of the bracket, so that a bent curve cannot stall the interpolation


@dataclass(frozen=True)
class Dial:
    """One amount to choose. Each array has a total for each setting, rising from 0."""

    savings: NDArray[np.float64]
    damages: NDArray[np.float64]


class Ladder:
    """Each rung turns one dial a step further: the one that saves most for its damage."""

    def __init__(self, dials: Sequence[Dial]) -> None:
        self._dials = len(dials)
        steps = [np.diff(dial.savings) for dial in dials]
        # A dial's steps come in order, so none can be cheaper than one before it.
        prices = [
            np.maximum.accumulate(np.diff(dial.damages) / own)
            for dial, own in zip(dials, steps, strict=True)
        ]
        order = np.argsort(np.concatenate(prices), kind="stable")
        self._turned = np.repeat(np.arange(len(dials)), list(map(len, steps)))[order]
        self.savings = np.cumsum([0, *np.concatenate(steps)[order]])

    @property
    def top(self) -> int:
        return len(self._turned)

    def settings(self, rung: int) -> list[int]:
        return list(np.bincount(self._turned[:rung], minlength=self._dials))

    def toward_top(self, rung: int, share: float) -> int:
        """A higher rung, which gains at least `share` of the savings that are left."""
        start, stop = self.savings[rung], self.savings[self.top]
        found = np.searchsorted(self.savings, start + share * (stop - start))
        return int(np.clip(found, rung + 1, self.top))

    def bracket(
        self,
        excess: Callable[[int], float],
        known: dict[int, float],
        tries: int,
        near_enough: float = 0,
    ) -> tuple[int, int]:
        """Close in on where `excess`, which rises with the rung, passes 0.

        Returns the highest rung found at or below 0, and the lowest above, which is past the top
        if there is none. `known` has the excess of rung 0 at least, and gains each new one.
        """
        for _ in range(tries):
            low, high = self._around_zero(known)
            if high - low <= 1 or known.get(high, np.inf) <= near_enough:
                break
            share = known[low] / (known[low] - known[high]) if high in known else 0.5
            start, stop = self.savings[low], self.savings[min(high, self.top)]
            wanted = start + np.clip(share, _LEAST_STEP, 1 - _LEAST_STEP) * (stop - start)
            rung = int(np.clip(np.searchsorted(self.savings, wanted), low + 1, high - 1))
            known[rung] = excess(rung)
        return self._around_zero(known)

    def _around_zero(self, known: dict[int, float]) -> tuple[int, int]:
        low = max(rung for rung, excess in known.items() if excess <= 0)
        return low, min((rung for rung in known if rung > low), default=self.top + 1)
