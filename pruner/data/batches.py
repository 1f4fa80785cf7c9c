"""Batches of samples, and functions that select, split and join them."""

import hashlib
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
        """The number of samples. Inputs whose first axes differ, as in a graph, are one sample."""
        length = common_length(self.inputs)
        return 1 if length is None else length

    def rows(self, chosen: slice | NDArray[Any]) -> "Batch":
        """Return the samples that a slice, a boolean mask or an array of indices selects."""
        if common_length(self.inputs) is None:
            return self
        return Batch(*(map_arrays(lambda array: array[chosen], part) for part in self))

    def singles(self) -> Iterator["Batch"]:
        """Yield each sample as a batch of its own."""
        return (self.rows(slice(index, index + 1)) for index in range(self.size))


Batching = Callable[[Iterable[Batch]], Iterator[Batch]]
"""Regroups the samples of any batches, in their order, into batches of a good size."""


def map_arrays(function: Callable[..., Any], *nests: Any) -> Any:
    """Apply `function` to the arrays of nested structures. None stays None."""
    return None if nests[0] is None else tf.nest.map_structure(function, *nests)


def common_length(arrays: Any) -> int | None:
    """Return the length of the first axis, or None unless all the arrays share it."""
    lengths = {array.shape[0] if array.shape else None for array in tf.nest.flatten(arrays)}
    return lengths.pop() if len(lengths) == 1 else None


def evenly_spaced(
    count: int, limit: int | None, groups: NDArray[Any] | None = None
) -> NDArray[np.intp]:
    """Return at most `limit` of `count` positions, spread from the first to the last.

    With `groups`, an id for each position, they are those of whole groups, and of at least one.
    """
    if groups is None:
        return np.linspace(0, count - 1, min(count, limit or count)).round().astype(np.intp)
    ids, sizes = np.unique(groups, return_counts=True)
    chosen = np.arange(len(ids))
    while limit and len(chosen) > 1 and (total := sizes[chosen].sum()) > limit:
        chosen = evenly_spaced(len(ids), max(len(chosen) * limit // total, 1))
    return np.flatnonzero(np.isin(groups, ids[chosen]))


def group_id(name: object) -> int:
    """Return a 64-bit hash of a group's name. The number 7 and the text "7" give the same."""
    spelled = str(name).strip().encode(errors="surrogatepass")
    return int.from_bytes(hashlib.blake2b(spelled, digest_size=8).digest(), signed=True)


def in_batches_of(size: int, pieces: Iterable[Batch]) -> Iterator[Batch]:
    """Regroup samples into batches of `size`. A batch ends early where the shape changes."""
    for _, alike in groupby(pieces, _sample_shapes):
        waiting: list[Batch] = []
        room = size
        for piece in alike:
            start = 0
            while start < piece.size:
                waiting.append(piece.rows(slice(start, start + room)))
                start, room = start + room, room - waiting[-1].size
                if not room:
                    yield _concatenate(waiting)
                    waiting, room = [], size
        if waiting:
            yield _concatenate(waiting)


def filled_batches(inputs: Inputs, size: int) -> Iterator[Inputs]:
    """Yield batches of exactly `size` samples. The last one is filled up by repeating samples."""
    batch = Batch(inputs)
    for start in range(0, batch.size, size):
        yield batch.rows(np.arange(start, start + size) % batch.size).inputs


def run_in_batches_of(
    size: int | None, run: Callable[[Inputs], list[NDArray[Any]]], inputs: Inputs
) -> list[NDArray[Any]]:
    """Run any batch through a function that takes only `size` samples, or any number for None."""
    if size is None:
        return run(inputs)
    parts = list(map(run, filled_batches(inputs, size)))
    joined = (np.concatenate(list(map(np.atleast_1d, ys))) for ys in zip(*parts, strict=True))
    return [y[: Batch(inputs).size] if len(y) == len(parts) * size else y for y in joined]


def _sample_shapes(batch: Batch) -> object:
    if common_length(batch.inputs) is None:
        return object()
    return [(x.shape[1:], x.dtype) for x in tf.nest.flatten(batch) if x is not None]


def _concatenate(pieces: list[Batch]) -> Batch:
    if len(pieces) == 1:
        return pieces[0]
    parts = zip(*pieces, strict=True)
    return Batch(*(map_arrays(lambda *arrays: np.concatenate(arrays), *part) for part in parts))
