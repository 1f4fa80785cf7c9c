"""Samples on disk, and the evenly spaced parts of them."""

from collections.abc import Iterable, Iterator
from functools import partial
from itertools import repeat
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from pruner.data.batches import Batch, Batching, evenly_spaced, evenly_spaced_groups, in_batches_of
from pruner.data.disk_list import DiskList

Purpose = Literal["calibration", "evaluation"]

_ONE_HELD_OUT_IN = 8
_MOST_HELD_OUT = 512


class Samples:
    """Batches as a model takes them. Each `Samples` has files of its own, until it is closed."""

    def __init__(
        self,
        batches: Iterable[Batch],
        purpose: Purpose,
        batching: Batching | None = None,
        unit: int = 1,
    ) -> None:
        """Without `batching`, parts of these samples keep the size of the largest batch.

        Any part has a multiple of `unit` samples.
        """
        self.unit = unit
        self.purpose = purpose
        self.inputs = DiskList()
        self._labels = DiskList()
        self._groups = DiskList()
        self.count = largest = 0
        try:
            for batch in batches:
                self.inputs.append(batch.inputs)
                if batch.labels is not None:
                    self._labels.append(batch.labels)
                if batch.groups is not None:
                    self._groups.append(batch.groups)
                self.count += batch.size
                largest = max(largest, batch.size)
        except BaseException:
            self.close()
            raise
        self.batching = batching or partial(in_batches_of, largest)

    @property
    def labels(self) -> DiskList | None:
        """The labels of each batch, if all have some."""
        return self._labels if 0 < len(self._labels) == len(self.inputs) else None

    @property
    def groups(self) -> DiskList | None:
        """The group ids of each batch, if all have some. A group may span several batches."""
        return self._groups if 0 < len(self._groups) == len(self.inputs) else None

    def __iter__(self) -> Iterator[Batch]:
        return map(Batch, self.inputs, self.labels or repeat(None), self.groups or repeat(None))

    def close(self) -> None:
        self.inputs.close()
        self._labels.close()
        self._groups.close()


def hold_out(samples: Samples) -> tuple[Samples, Samples]:
    """The part to fit on, and about an eighth to judge by. One sample leaves none to judge by."""
    held = np.zeros(samples.count, bool)
    if samples.count > samples.unit:
        held[_spaced(samples, min(samples.count // _ONE_HELD_OUT_IN, _MOST_HELD_OUT))] = True
    if held.all():  # A single group cannot be divided.
        held[:] = False
    return _part(samples, ~held), _part(samples, held)


def thinned(samples: Samples, most: int) -> Samples:
    """A copy of at most `most` evenly spaced samples."""
    chosen = np.zeros(samples.count, bool)
    chosen[_spaced(samples, most)] = True
    return _part(samples, chosen)


def in_whole_batches(samples: Samples, size: int) -> Samples:
    """A copy for a model that takes only batches of `size`. What fills none is left out."""

    def batching(pieces: Iterable[Batch]) -> Iterator[Batch]:
        return (batch for batch in in_batches_of(size, pieces) if batch.size == size)

    return Samples(batching(samples), samples.purpose, batching, unit=size)


def _spaced(samples: Samples, most: int) -> NDArray[np.intp]:
    most = max(most // samples.unit, 1) * samples.unit
    if samples.groups:
        return evenly_spaced_groups(np.concatenate(list(samples.groups)), most)
    return evenly_spaced(samples.count, most)


def _part(samples: Samples, chosen: NDArray[np.bool_]) -> Samples:
    def pieces() -> Iterator[Batch]:
        start = 0
        for batch in samples:
            rows = chosen[start : start + batch.size]
            start += batch.size
            if rows.any():
                yield batch.rows(rows)

    return Samples(samples.batching(pieces()), samples.purpose, samples.batching, samples.unit)
