"""Keeps batches of samples on disk, and takes evenly spaced subsets of them."""

from collections.abc import Iterable, Iterator
from functools import partial
from itertools import repeat
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from pruner.data.batches import Batch, Batching, evenly_spaced, in_batches_of
from pruner.data.disk_list import DiskList
from pruner.data.runnable import Preprocess

Purpose = Literal["calibration", "evaluation"]

_ONE_HELD_OUT_IN = 8
_MAX_HELD_OUT = 512


class Samples:
    """Batches as a model takes them, in temporary files that last until `close`."""

    def __init__(
        self,
        batches: Iterable[Batch],
        purpose: Purpose,
        batching: Batching | None = None,
        unit: int = 1,
    ) -> None:
        """Write `batches` to disk.

        `batching` regroups them first, and later any subset. Without it, they stay as they are, and
        a subset's batches are as large as the largest here. The number of samples in a subset is a
        multiple of `unit`.
        """
        self.unit = unit
        self.purpose = purpose
        self.inputs = DiskList()
        self._labels = DiskList()
        self._groups = DiskList()
        self.count = largest = 0
        try:
            for batch in batching(batches) if batching else batches:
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


def hold_out(samples: Samples, content: NDArray[np.intp] | None = None) -> tuple[Samples, Samples]:
    """Split the samples into the rest and about an eighth that is held out, in that order.

    Groups stay whole. Without groups, so do samples with the same number in `content`, which has
    the shape [count]. If there is only one sample or group, nothing is held out.
    """
    held = np.zeros(samples.count, bool)
    if samples.count > samples.unit:
        limit = min(samples.count // _ONE_HELD_OUT_IN, _MAX_HELD_OUT)
        held = _spaced(samples, limit, content)
    if held.all():  # A single group cannot be divided.
        held[:] = False
    return subset(samples, ~held), subset(samples, held)


def thinned(samples: Samples, limit: int) -> Samples:
    """Return a copy of at most `limit` evenly spaced samples, in whole groups."""
    return subset(samples, _spaced(samples, limit))


def in_whole_batches(samples: Samples, size: int) -> Samples:
    """Return a copy in batches of exactly `size`, without the samples that are left over."""

    def batching(pieces: Iterable[Batch]) -> Iterator[Batch]:
        return (batch for batch in in_batches_of(size, pieces) if batch.size == size)

    return Samples(samples, samples.purpose, batching, unit=size)


def preprocessed(samples: Samples, preprocess: Preprocess) -> Samples:
    """Return a copy with each sample changed. A batch then ends wherever the shape changes."""
    singles = (single for batch in samples for single in batch.singles())
    changed = (Batch(*preprocess(each.inputs, each.labels), each.groups) for each in singles)
    return Samples(changed, samples.purpose, samples.batching)


def _spaced(
    samples: Samples, limit: int, content: NDArray[np.intp] | None = None
) -> NDArray[np.bool_]:
    """Return True for evenly spaced samples. Groups, or else equal `content`, stay whole."""
    limit = max(limit // samples.unit, 1) * samples.unit
    groups = np.concatenate(list(samples.groups)) if samples.groups else content
    chosen = np.zeros(samples.count, bool)
    chosen[evenly_spaced(samples.count, limit, groups)] = True
    return chosen


def subset(samples: Samples, chosen: NDArray[np.bool_]) -> Samples:
    """Return a copy of the samples for which `chosen`, of shape [count], is true."""

    def pieces() -> Iterator[Batch]:
        start = 0
        for batch in samples:
            rows = chosen[start : start + batch.size]
            start += batch.size
            if rows.any():
                yield batch.rows(rows)

    return Samples(pieces(), samples.purpose, samples.batching, samples.unit)
