"""Where a search's candidates lie in the page's plot of quality against speed or sparsity."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

if TYPE_CHECKING:
    from pruner.reporting.report import Candidate

_LEFT, _RIGHT, _BOTTOM, _TOP = 60, 540, 214, 40
_TICKS = 5


class Plot(NamedTuple):
    across: str
    columns: list[tuple[float, str]]
    rows: list[tuple[float, str]]
    points: list[tuple[float, float, bool]]


def plot_of(candidates: Sequence[Candidate]) -> Plot:
    """Both axes start from the dense model."""
    if all(candidate.times_faster for candidate in candidates):
        across, origin, style = "Times as fast", 1.0, "{:.2f}"
        gains = [candidate.times_faster or origin for candidate in candidates]
    else:
        across, origin, style = "Weights removed", 0.0, "{:.0%}"
        gains = [candidate.removed for candidate in candidates]
    x_of, columns = _axis([origin, *gains], _LEFT, _RIGHT, style)
    y_of, rows = _axis([0, *(candidate.drop for candidate in candidates)], _BOTTOM, _TOP, "{:.1%}")
    points = [(x_of(x), y_of(c.drop), c.chosen) for x, c in zip(gains, candidates, strict=True)]
    return Plot(across, columns, rows, points)


def _axis(
    values: Sequence[float], start: int, stop: int, style: str
) -> tuple[Callable[[float], float], list[tuple[float, str]]]:
    low = min(values)
    high = low + (1.05 * (max(values) - low) or 0.01)

    def place(value: float) -> float:
        return round(float(np.interp(value, [low, high], [start, stop])), 1)

    return place, [(place(tick), style.format(tick)) for tick in np.linspace(low, high, _TICKS)]
