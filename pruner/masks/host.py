"""Selection in NumPy, for eager tensors that are already in the host's memory.

Everything here works on keys. A key is the bit pattern of a float without its sign, as an unsigned
integer. Keys sort as magnitudes do, and NumPy compares them far faster than half-precision floats.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pruner.weights.memory import aligned_copy, aligned_empty

DIGIT_BITS = 16
"""Keys are counted by this many bits at a time."""

_CHUNK = 1 << 17  # keys that fit the cache
_MARGIN = 3.5  # standard deviations of the cutoff's rank in the sample; a miss only costs time
_WIDEST_RANGE = 1 / 8  # of all keys, since each key in the sampled range is copied

Keys = NDArray[np.unsignedinteger[Any]]


class Selection(NamedTuple):
    kept: NDArray[np.bool_]
    """True for each kept value, in the shape of the values."""
    lowest_kept: float
    """The smallest kept magnitude, or infinity if nothing is kept."""
    highest: float
    """The largest magnitude, or NaN if there is one."""


def remove_lowest(
    values: NDArray[Any], sparsity: float, axes: Sequence[int] | None = None
) -> Selection:
    """Remove the `round(sparsity * values.size)` values of the smallest magnitude.

    Among equal ones, the first in `values.transpose(axes)` goes first.
    """
    count, order = round(sparsity * values.size), list(axes or range(values.ndim))
    return _select_by_sample(values, count, order) or _select_by_partition(values, count, order)


def lowest_kept(scores: NDArray[Any], kept: NDArray[np.bool_]) -> float:
    """The lowest kept score, or infinity if nothing is kept. Scores are never negative."""
    keys, flags = _bits(scores), kept.ravel()
    # False minus 1 has every bit set, which hides a key several times faster than `np.where`.
    lowest = min((keys[part] | flags[part].astype(keys.dtype) - 1).min() for part in _chunks(keys))
    return float(np.fmin(lowest.view(scores.dtype), math.inf))


def highest(scores: NDArray[Any]) -> float:
    """The highest score, or NaN if there is one."""
    return float(_bits(scores).max().view(scores.dtype))


def magnitudes(values: NDArray[Any]) -> NDArray[Any]:
    """Return the absolute values as a vector, in memory that TensorFlow can adopt."""
    bits = _bits(values)
    return _keys(bits, out=aligned_empty(bits.shape, bits.dtype)).view(values.dtype)


def zero_removed(values: NDArray[Any], kept: NDArray[np.bool_]) -> NDArray[Any]:
    """Return `values` with +0.0 where `kept` is False, and the same bits elsewhere."""
    return (_bits(values) * kept.ravel()).view(values.dtype).reshape(values.shape)


def count_digits(scores: NDArray[Any], prefix: int, shift: int) -> NDArray[np.int64]:
    """Count the keys by their 16 bits from bit `shift` up, among those with `prefix` above that."""
    keys, counts = _bits(scores), np.zeros(1 << DIGIT_BITS, np.int64)
    for part in _chunks(keys, 4 * _CHUNK):
        digits = keys[part] >> shift if shift else keys[part]
        if shift + DIGIT_BITS < 8 * keys.itemsize:
            digits = digits.compress(digits >> DIGIT_BITS == prefix) % len(counts)
        found = np.bincount(digits.astype(np.intp))
        counts[: len(found)] += found
    return counts


def _select_by_sample(values: NDArray[Any], count: int, axes: list[int]) -> Selection | None:
    """Select in one pass, or return None if the sample was misleading or the values are few.

    A random sample gives a narrow range that should hold the cutoff (Floyd and Rivest). The pass
    decides for the values outside that range, and collects those inside it to be ranked exactly.
    """
    bits = _bits(values)
    if bits.size <= _CHUNK or not 0 < count < bits.size:
        return None
    if (bounds := _likely_range(bits, count / bits.size)) is None:
        return None
    low, high = bounds
    kept = aligned_empty(bits.shape, np.bool_)
    places, candidates, largest = [], [], []
    for part in _chunks(bits):
        keys = _keys(bits[part])
        in_range = keys >= low
        count -= keys.size - int(np.count_nonzero(in_range))
        in_range ^= np.greater(keys, high, out=kept[part])
        (found,) = in_range.nonzero()
        places.append(found + part.start)
        candidates.append(keys.take(found))
        largest.append(keys.max())
    at, keys = np.concatenate(places), np.concatenate(candidates)
    if not 0 <= count < len(keys):
        return None

    lowest = np.partition(keys, count)[count]
    kept[at] = keys >= lowest
    if ties_to_remove := count - int(np.count_nonzero(keys < lowest)):
        ties = at[keys == lowest]
        index = np.unravel_index(ties, values.shape)
        ranks = np.ravel_multi_index([index[a] for a in axes], [values.shape[a] for a in axes])
        kept[ties[np.argpartition(ranks, ties_to_remove)[:ties_to_remove]]] = False
    magnitudes = (float(key.view(values.dtype)) for key in (lowest, max(largest)))
    return Selection(kept.reshape(values.shape), *magnitudes)


def _likely_range(bits: Keys, share: float) -> tuple[int, int] | None:
    """The least and the greatest key between which the quantile `share` very likely lies."""
    size = round(bits.size ** (2 / 3) / 2)
    sample = np.sort(_keys(bits.take(np.random.default_rng(0).integers(bits.size, size=size))))
    middle = round(share * size)
    margin = math.ceil(_MARGIN * (1 + math.sqrt(size * share * (1 - share))))
    low = int(sample[middle - margin]) if middle >= margin else 0
    high = int(sample[middle + margin]) if middle + margin < size else np.iinfo(bits.dtype).max
    # In a weight that is already pruned, `low` may be the zeros, which are too many to collect.
    for least in (low, low + 1):
        if least <= high and np.mean((sample >= least) & (sample <= high)) <= _WIDEST_RANGE:
            return least, high
    return None


def _select_by_partition(values: NDArray[Any], count: int, axes: list[int]) -> Selection:
    ordered = values.transpose(axes)
    keys = _keys(_bits(ordered))
    if count == keys.size:
        kept, lowest = np.zeros(keys.shape, np.bool_), math.inf
    else:
        key = np.partition(keys, count)[count] if count else keys.min()
        kept, lowest = keys >= key, float(key.view(values.dtype))
        ties_to_remove = count - (keys.size - int(np.count_nonzero(kept)))
        for part in _chunks(keys):
            if not ties_to_remove:
                break
            ties = np.flatnonzero(keys[part] == key)[:ties_to_remove]
            kept[part][ties] = False
            ties_to_remove -= len(ties)
    kept = aligned_copy(kept.reshape(ordered.shape).transpose(np.argsort(axes)))
    return Selection(kept, lowest, float(keys.max().view(values.dtype)))


def _bits(values: NDArray[Any]) -> Keys:
    return values.ravel().view(f"u{values.itemsize}")


def _keys(bits: Keys, out: Keys | None = None) -> Keys:
    keys: Keys = np.bitwise_and(bits, np.iinfo(bits.dtype).max >> 1, out=out)
    return keys


def _chunks(keys: Keys, size: int = _CHUNK) -> list[slice]:
    return [slice(start, start + size) for start in range(0, keys.size, size)]
