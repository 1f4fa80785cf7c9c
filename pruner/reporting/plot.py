"""Lays out the page's plot of a search's candidates: their drop against speed or sparsity."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from pruner.reporting.data import Candidate

_LEFT, _RIGHT, _BOTTOM, _TOP = 60, 540, 214, 40
_TICKS = 5


class Plot(NamedTuple):
    """Positions are in the coordinates of the page's SVG."""

    x_title: str
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    points: list[tuple[float, float, bool]]
    """Each candidate's x and y, and whether it was chosen."""


def plot_of(candidates: Sequence[Candidate]) -> Plot:
    """Return the plot, whose axes both include the dense model."""
    if all(candidate.times_faster for candidate in candidates):
        x_title, origin, style = "Times as fast", 1.0, "{:.2f}"
        gains = [candidate.times_faster or origin for candidate in candidates]
    else:
        x_title, origin, style = "Weights removed", 0.0, "{:.0%}"
        gains = [candidate.removed for candidate in candidates]
    x_of, x_ticks = _axis([origin, *gains], _LEFT, _RIGHT, style)
    y_of, y_ticks = _axis(
        [0, *(candidate.drop for candidate in candidates)], _BOTTOM, _TOP, "{:.1%}"
    )
    points = [(x_of(x), y_of(c.drop), c.chosen) for x, c in zip(gains, candidates, strict=True)]
    return Plot(x_title, x_ticks, y_ticks, points)


def _axis(
    values: Sequence[float], start: int, stop: int, style: str
) -> tuple[Callable[[float], float], list[tuple[float, str]]]:
    """Return a function from a value to its position between `start` and `stop`, and ticks."""
    low = min(values)
    high = low + (1.05 * (max(values) - low) or 0.01)

    def place(value: float) -> float:
        return round(float(np.interp(value, [low, high], [start, stop])), 1)

    return place, [(place(tick), style.format(tick)) for tick in np.linspace(low, high, _TICKS)]
