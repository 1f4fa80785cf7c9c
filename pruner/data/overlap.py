"""Finds the samples that two sets share, by their content."""

import hashlib
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any

import numpy as np
import tensorflow as tf
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from pruner.data.batches import Batch
from pruner.data.request import MASK, TOKENS
from pruner.data.runnable import Inputs
from pruner.data.samples import Samples

_SHARED_RUN_TOKENS = 64
_FLOAT32_EXACT_UP_TO = 2**24


def find_shared(
    first: Samples, second: Samples, *, is_running_text: bool = False
) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
    """Return, for each sample of each set, whether its input also occurs in the other set.

    Labels, padding, batching and number types make no difference. Two windows of running text can
    overlap in part, so they count as shared if they have a long run of tokens in common. If one
    row of a group is shared, all its rows count as shared.
    """
    widths = [max(map(_token_width, part.inputs), default=0) for part in (first, second)]
    # The sets may be cut to different lengths, and a sample that is cut ends in a special token.
    compared = None if widths[0] == widths[1] or min(widths) < 2 else min(widths) - 1
    batches = map(tf.nest.flatten, chain(first.inputs, second.inputs))
    is_ragged = len({tuple(x.shape[1:] for x in arrays) for arrays in batches}) > 1

    def digests(inputs: Inputs) -> list[bytes]:
        if is_running_text:
            run = min(_SHARED_RUN_TOKENS, *widths)
            return [_digest([tokens]) for tokens in sliding_window_view(inputs[TOKENS][0], run)]
        arrays = _content(inputs, compared)
        # Keras pads with zeros, at either end.
        return [_digest([np.trim_zeros(x.ravel()) for x in arrays] if is_ragged else arrays)]

    ours, theirs = ([digests(x) for x in _single_inputs(part.inputs)] for part in (first, second))
    common = set(chain.from_iterable(ours)).intersection(chain.from_iterable(theirs))

    def shared(samples: Samples, digests_of_each: list[list[bytes]]) -> NDArray[np.bool_]:
        is_shared = np.array([not common.isdisjoint(each) for each in digests_of_each], bool)
        if not samples.groups:
            return is_shared
        groups = np.concatenate(list(samples.groups))
        return np.isin(groups, groups[is_shared])

    return shared(first, ours), shared(second, theirs)


def number_by_content(batches: Iterable[Inputs]) -> NDArray[np.intp]:
    """Number the samples in their order, giving a copy the number of its first occurrence."""
    numbers: dict[bytes, int] = {}
    digests = (_digest(_content(inputs, None)) for inputs in _single_inputs(batches))
    return np.fromiter((numbers.setdefault(digest, len(numbers)) for digest in digests), np.intp)


def count_distinct(batches: Iterable[Inputs]) -> int:
    """Return how many different samples the batches hold."""
    return int(number_by_content(batches).max(initial=-1)) + 1


def _single_inputs(batches: Iterable[Inputs]) -> Iterator[Inputs]:
    return (single.inputs for inputs in batches for single in Batch(inputs).singles())


def _has_padded_tokens(inputs: Inputs) -> bool:
    if not (isinstance(inputs, dict) and TOKENS in inputs and MASK in inputs):
        return False
    return bool(inputs[MASK].ndim == 2 and inputs[MASK].shape == inputs[TOKENS].shape)


def _token_width(inputs: Inputs) -> int:
    """Return the most tokens in a sample of a batch, without padding, or 0 if it has no tokens."""
    return int(np.count_nonzero(inputs[MASK], axis=1).max()) if _has_padded_tokens(inputs) else 0


def _content(inputs: Inputs, max_tokens: int | None) -> list[NDArray[Any]]:
    """Return the arrays of one sample, without padding and cut to `max_tokens`."""
    if not _has_padded_tokens(inputs):
        return list(tf.nest.flatten(inputs))
    is_real = inputs[MASK] != 0
    # Token types follow from the tokens, and only one of the sets may have them.
    arrays = tf.nest.flatten({key: x for key, x in inputs.items() if key != "token_type_ids"})
    return [x[is_real][:max_tokens] if x.shape[:2] == is_real.shape else x for x in arrays]


def _digest(arrays: list[NDArray[Any]]) -> bytes:
    digest = hashlib.blake2b(digest_size=16)
    for array in arrays:
        if array.dtype.kind in "OSU":
            digest.update(repr(array.ravel().tolist()).encode())
            continue
        is_large = array.dtype.kind in "iu" and np.abs(array).max(initial=0) > _FLOAT32_EXACT_UP_TO
        dtype = np.complex64 if array.dtype.kind == "c" else np.int64 if is_large else np.float32
        values = array.astype(dtype) + 0  # The sum turns -0.0 into 0.0.
        digest.update(f"{array.size}:".encode() + values.tobytes())
    return digest.digest()
