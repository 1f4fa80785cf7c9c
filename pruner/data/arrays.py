"""Checks arrays of samples, and cuts them into batches."""

import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from pruner.data.batches import Batch, common_length, evenly_spaced, in_batches_of, map_arrays
from pruner.data.request import MASK, TOKENS, ReadRequest
from pruner.data.samples import Samples
from pruner.errors import PrunerError

_BATCH_SIZE = 32
_MAX_BATCH_BYTES = 32 * 2**20


def array_samples(whole: Batch, request: ReadRequest) -> Samples:
    """Cut arrays that hold all the samples into batches, reading one slice at a time."""
    count = count_samples(whole.inputs, request)
    labels = _class_numbers(matching_labels(whole.labels, count, request), request)
    whole = whole._replace(labels=labels)
    size = batch_size(whole.inputs, request)
    chosen = evenly_spaced(count, request.limit, whole.groups)

    def pieces() -> Iterator[Batch]:
        for start in range(0, count, size):
            first, last = np.searchsorted(chosen, [start, start + size])
            if first < last:
                piece = whole.rows(slice(start, start + size))
                yield checked(piece.rows(chosen[first:last] - start), request)

    return Samples(pieces(), request.purpose, partial(in_batches_of, size))


def count_samples(arrays: Any, request: ReadRequest) -> int:
    """Return the length of the first axis, which all the arrays must share."""
    shapes = [array.shape for array in tf.nest.flatten(arrays)]
    if () in shapes:
        raise request.error("holds a single value where an array of samples is needed")
    if len(lengths := sorted({shape[0] for shape in shapes})) > 1:
        raise request.error(f"has arrays that differ in their number of samples: {lengths}")
    if not sum(lengths):
        raise request.error("is empty")
    return int(lengths[0])


def batch_size(inputs: Any, request: ReadRequest) -> int:
    """Return how many such samples fit in a batch, within the limits on bytes and tokens."""
    sample_bytes = sum(math.prod(x.shape[1:]) * x.dtype.itemsize for x in tf.nest.flatten(inputs))
    size = min(_BATCH_SIZE, _MAX_BATCH_BYTES // max(sample_bytes, 1))
    if isinstance(inputs, dict) and TOKENS in inputs:
        size = min(size, request.tokens_per_batch // max(inputs[TOKENS].shape[-1], 1))
    return max(size, 1)


def checked(batch: Batch, request: ReadRequest) -> Batch:
    """Check that the inputs are dense and finite, and add an attention mask if one is missing."""
    inputs = tf.nest.map_structure(partial(_checked_array, request=request), batch.inputs)
    takes_mask = MASK in (*request.input_names, *request.model.input_spec.optional_names)
    keys = inputs.keys() if isinstance(inputs, dict) else set()
    # Only without a mask does transformers tell packed sequences apart by their positions.
    if takes_mask and TOKENS in keys and keys.isdisjoint({MASK, "position_ids"}):
        inputs[MASK] = np.ones_like(inputs[TOKENS])
    labels = matching_labels(batch.labels, common_length(inputs), request)
    return Batch(inputs, map_arrays(np.asarray, _class_numbers(labels, request)), batch.groups)


def _class_numbers(labels: Any, request: ReadRequest) -> Any:
    """Convert a flat array of class names to numbers. Other labels are returned as they are."""
    if not (hasattr(labels, "dtype") and labels.dtype.kind in "SU" and len(labels.shape) == 1):
        return labels
    names = np.char.decode(labels[:], errors="replace") if labels.dtype.kind == "S" else labels[:]
    return request.label_reader.read_all(("in its labels", name) for name in names.tolist())


def matching_labels(labels: Any, count: int | None, request: ReadRequest) -> Any:
    """Return the labels if there is one for each sample. Otherwise refuse or drop them."""
    if labels is None or count is None:
        return None
    if common_length(labels) == count:
        return labels
    if request.needs_valid_labels:
        shapes = map_arrays(lambda array: list(array.shape), labels)
        raise request.error(f"has labels of shape {shapes} for {count} samples")
    return None


def _checked_array(values: NDArray[Any], request: ReadRequest) -> NDArray[Any]:
    try:
        tensor = tf.convert_to_tensor(values)
    except (TypeError, ValueError) as error:
        raise not_dense_error(request) from error
    if tensor.dtype.is_floating and not tf.reduce_all(tf.math.is_finite(tensor)):
        raise request.error("holds NaN or infinity")
    return np.asarray(tensor)


def not_dense_error(request: ReadRequest) -> PrunerError:
    return request.error("must be dense arrays of numbers or text")
