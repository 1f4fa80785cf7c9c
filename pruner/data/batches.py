"""Batches of samples, and how they are taken apart and put together."""

from collections.abc import Callable, Iterable, Iterator
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from pruner.data.runnable import Inputs


class Batch(NamedTuple):
    inputs: Inputs
    labels: Any = None
    groups: NDArray[np.int64] | None = None
    """An id for each sample, of shape [size]. The rows of one query have the same id."""

    @property
    def size(self) -> int:
        """Arrays with no first axis in common, such as those of a graph, are one sample."""
        length = common_length(self.inputs)
        return 1 if length is None else length

    def rows(self, chosen: slice | NDArray[Any]) -> "Batch":
        if common_length(self.inputs) is None:
            return self
        return Batch(*(map_arrays(lambda array: array[chosen], part) for part in self))


Batching = Callable[[Iterable[Batch]], Iterator[Batch]]
"""Regroups the samples of any batches, in their order, into batches of a good size."""


def map_arrays(function: Callable[..., Any], *nests: Any) -> Any:
    return None if nests[0] is None else tf.nest.map_structure(function, *nests)


def common_length(arrays: Any) -> int | None:
    lengths = {array.shape[0] if array.shape else None for array in tf.nest.flatten(arrays)}
    return lengths.pop() if len(lengths) == 1 else None


def evenly_spaced(count: int, most: int | None) -> NDArray[np.intp]:
    """At most `most` of `count` positions, from the first to the last."""
    return np.linspace(0, count - 1, min(count, most or count)).round().astype(np.intp)


def evenly_spaced_groups(groups: NDArray[Any], most: int | None) -> NDArray[np.intp]:
    """Return the positions of evenly spaced whole groups: at most `most`, or else one group."""
    ids, sizes = np.unique(groups, return_counts=True)
    chosen = np.arange(len(ids))
    while most and len(chosen) > 1 and (total := sizes[chosen].sum()) > most:
        chosen = evenly_spaced(len(ids), max(len(chosen) * most // total, 1))
    return np.flatnonzero(np.isin(groups, ids[chosen]))


def in_batches_of(size: int, pieces: Iterable[Batch]) -> Iterator[Batch]:
    """Only neighbours whose samples have the same shape can share a batch."""
    for _, alike in groupby(pieces, _sample_shapes):
        waiting: list[Batch] = []
        room = size
        for piece in alike:
            start = 0
            while start < piece.size:
                waiting.append(piece.rows(slice(start, start + room)))
                start, room = start + room, room - waiting[-1].size
                if not room:
                    yield _joined(waiting)
                    waiting, room = [], size
        if waiting:
            yield _joined(waiting)


def _sample_shapes(batch: Batch) -> object:
    if common_length(batch.inputs) is None:
        return object()
    return [(x.shape[1:], x.dtype) for x in tf.nest.flatten(batch) if x is not None]


def _joined(pieces: list[Batch]) -> Batch:
    if len(pieces) == 1:
        return pieces[0]
    parts = zip(*pieces, strict=True)
    return Batch(*(map_arrays(lambda *arrays: np.concatenate(arrays), *part) for part in parts))
