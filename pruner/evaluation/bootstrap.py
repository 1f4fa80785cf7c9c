"""Estimates how far a figure would vary on other samples, by resampling with replacement."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

_MAX_UNITS = 1024
_RESAMPLES, _RESAMPLES_AT_ONCE = 2000, 50


@dataclass(frozen=True)
class Units:
    """The sets of samples that are drawn whole: single samples, or the rows of one group.

    Beyond 1,024 of them, several share a unit. That bounds the cost, and leaves the variance of a
    sum as it is.
    """

    of_sample: NDArray[np.intp]
    """The unit of each sample, of shape [samples]."""

    @classmethod
    def of(cls, sample_count: int, groups: Iterable[NDArray[np.int64]] | None) -> Self:
        if groups is None:
            return cls(np.arange(sample_count) % _MAX_UNITS)
        return cls(np.unique(np.concatenate(list(groups)), return_inverse=True)[1] % _MAX_UNITS)

    @property
    def count(self) -> int:
        return int(self.of_sample.max()) + 1

    def totals(self, rows: NDArray[np.float64]) -> NDArray[np.float64]:
        """Sum `[samples, statistics]` into `[units, statistics]`."""
        totals = np.zeros((self.count, rows.shape[1]))
        np.add.at(totals, self.of_sample, rows)
        return totals


def resampled_sums(*totals: NDArray[np.float64]) -> Iterable[list[NDArray[np.float64]]]:
    """Yield sums of shape `[resamples, statistics]` for each array of `[units, statistics]`.

    All arrays get the same draws, so the results are paired. The draws are seeded, and come in
    several parts to bound memory.
    """
    random, count = np.random.default_rng(0), len(totals[0])
    offsets = count * np.arange(_RESAMPLES_AT_ONCE)[:, None]
    for _ in range(_RESAMPLES // _RESAMPLES_AT_ONCE):
        drawn = random.integers(count, size=(_RESAMPLES_AT_ONCE, count)) + offsets
        times_drawn = np.bincount(drawn.ravel(), minlength=drawn.size).reshape(drawn.shape)
        yield [times_drawn.astype(np.float64) @ array for array in totals]
