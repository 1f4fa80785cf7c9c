"""Finds the moving averages and copies of weights in Keras's HDF5 files.

These must get their weight's mask, but the files do not label them. So they are recognised by their
values, from a sample of each tensor that has the shape of a weight.
"""

import functools
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from pruner.weights.tensors import FLOAT_TYPES, TensorInfo

Sample = Callable[[str], NDArray[np.float64]]

# Relative to a weight's norm, a momentum lies about 1 away, and an unrelated weight about 1.4.
_AVERAGE_DISTANCE = 0.5
_AVERAGE_COSINE = 0.5


def find_averages_and_copies(
    tensors: Mapping[str, TensorInfo], sample: Sample, use_ema: bool | None
) -> dict[str, str]:
    """Map the key of each average or copy to that of its weight.

    `use_ema` is the optimizer's setting, or None if the file does not say.
    """
    sample = functools.cache(sample)
    weights: dict[tuple[int, ...], list[str]] = defaultdict(list)
    optimizers: dict[str, list[str]] = defaultdict(list)
    for key, info in tensors.items():
        if len(info.shape) < 2 or not info.size or info.dtype not in FLOAT_TYPES:
            continue
        if info.role != "optimizer":
            weights[info.shape].append(key)
        elif use_ema is not False:
            optimizers[key.rpartition("/vars/")[0]].append(key)

    weight_of: dict[str, str] = {}
    for alike in weights.values():
        weight_of |= _tied_copies(alike, tensors, sample)
    for slots in optimizers.values():
        pairs = [(s, w) for s in slots for w in weights[tensors[s].shape] if w not in weight_of]
        weight_of |= _averages(pairs, sample, use_ema)
    return weight_of


def _tied_copies(
    alike: Sequence[str], tensors: Mapping[str, TensorInfo], sample: Sample
) -> dict[str, str]:
    """Find the copies among tensors of one shape.

    A custom layer or a wrapper that also holds another layer's variable saves it a second time.
    """
    return {
        key: original
        for key in alike
        if tensors[key].assumed
        for original in alike
        if not tensors[original].assumed or _is_wrapped(tensors[original], tensors[key])
        if np.array_equal(sample(key), sample(original)) and sample(key).std() > 0
    }


def _is_wrapped(inner: TensorInfo, outer: TensorInfo) -> bool:
    return inner.name.split("/")[:-2] == outer.name.split("/")[:-1] != []


def _averages(
    pairs: Sequence[tuple[str, str]], sample: Sample, use_ema: bool | None
) -> dict[str, str]:
    """Pair one optimizer's slots with weights, one to one and nearest first."""
    similar = []
    with np.errstate(all="ignore"):  # Zeros and NaN give NaN, which resembles nothing.
        for slot, weight in pairs:
            a, w = sample(slot), sample(weight)
            if a @ w / np.sqrt((a @ a) * (w @ w)) > _AVERAGE_COSINE:
                similar.append((float(np.linalg.norm(a - w) / np.linalg.norm(w)), slot, weight))
    similar.sort(key=lambda match: match[0])
    if not similar or not (use_ema or similar[0][0] < _AVERAGE_DISTANCE):
        return {}
    averages: dict[str, str] = {}
    for _, slot, weight in similar:
        if slot not in averages and weight not in averages.values():
            averages[slot] = weight
    return averages
