"""Selection among block scores in NumPy, for eager calls: two passes, and no compilation."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pruner.weights.memory import aligned_empty

_CHUNK = 1 << 17  # scores that fit the cache
_MARGIN = 3.5  # standard deviations of the cut's rank in the sample; a miss only costs time

Keys = NDArray[np.unsignedinteger[Any]]
Cutoff = tuple[Any, int]
"""The highest key that goes, and how many blocks with that key go."""


def remove_lowest(scores: NDArray[Any], sparsity: float) -> NDArray[np.bool_]:
    keys, count = _keys(scores), round(sparsity * scores.size)
    if count == 0:
        return np.ones(scores.shape, np.bool_)
    cutoff, ties_to_remove = _sampled_cutoff(keys, count) or _cutoff(keys, count)
    kept = aligned_empty(keys.shape, np.bool_)
    for part in _chunks(keys):
        np.greater_equal(keys[part], cutoff, out=kept[part])
        if ties_to_remove:
            ties = np.flatnonzero(keys[part] == cutoff)[:ties_to_remove]
            kept[part][ties] = False
            ties_to_remove -= len(ties)
    return kept.reshape(scores.shape)


def lowest_kept(scores: NDArray[Any], kept: NDArray[np.bool_]) -> float:
    keys, flags = _keys(scores), kept.ravel()
    # False minus 1 has every bit set, which hides a key several times faster than `np.where`.
    lowest = min((keys[part] | flags[part].astype(keys.dtype) - 1).min() for part in _chunks(keys))
    return float(np.fmin(lowest.view(scores.dtype), math.inf))


def highest(scores: NDArray[Any]) -> float:
    """NaN if there is one. NumPy compares integers far faster than half-precision floats."""
    return float(_keys(scores).max().view(scores.dtype))


def _cutoff(keys: Keys, count: int) -> Cutoff:
    key = np.partition(keys, count - 1)[count - 1]
    return key, count - int(np.count_nonzero(keys < key))


def _sampled_cutoff(keys: Keys, count: int) -> Cutoff | None:
    """Bracket the cut with a sample (Floyd and Rivest), so that few keys need copying."""
    if keys.size <= _CHUNK:
        return None
    size, share = round(keys.size ** (2 / 3)), count / keys.size
    sample = np.sort(keys[np.random.default_rng(0).integers(keys.size, size=size)])
    middle = round(share * size)
    margin = math.ceil(_MARGIN * (1 + math.sqrt(size * share * (1 - share))))
    low = sample[middle - margin] if middle >= margin else 0
    high = sample[middle + margin] if middle + margin < size else keys.max()

    # Ties at either end are only counted: an already pruned weight is mostly ties.
    at_low = at_high = 0
    between = []
    for part in _chunks(keys):
        chunk = keys[part]
        from_low = chunk >= low
        count -= chunk.size - int(np.count_nonzero(from_low))
        near = chunk.compress(from_low & (chunk <= high))
        between.append(near[(near > low) & (near < high)])
        at_low += int(np.count_nonzero(near == low))
        at_high += int(np.count_nonzero(near == high)) if high > low else 0
    inner = np.concatenate(between)
    below_high = at_low + len(inner)
    if not 0 < count <= below_high + at_high:
        return None
    if count <= at_low:
        return low, count
    return _cutoff(inner, count - at_low) if count <= below_high else (high, count - below_high)


def _keys(scores: NDArray[Any]) -> Keys:
    return scores.ravel().view(f"u{scores.itemsize}")


def _chunks(keys: Keys) -> list[slice]:
    return [slice(start, start + _CHUNK) for start in range(0, keys.size, _CHUNK)]
