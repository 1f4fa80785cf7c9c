"""Reads samples from Python objects: arrays, lists, dicts, strings, datasets and iterators."""

from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import tensorflow as tf
from numpy.lib.npyio import NpzFile

from pruner.data.arrays import array_samples, batch_size, checked, count_samples, matching_labels
from pruner.data.batches import Batch, in_batches_of, map_arrays
from pruner.data.npz import archive_samples
from pruner.data.request import ReadRequest
from pruner.data.rows import row_samples
from pruner.data.samples import Samples
from pruner.data.structure import as_labels, is_array, to_batch, tuple_to_batch
from pruner.data.text import TextRow, text_encoder
from pruner.errors import warn

# How much is read of a stream that does not say how long it is.
_MAX_BATCHES = 10_000
_MAX_BYTES = 2 * 2**30


def read_object(data: Any, request: ReadRequest) -> Samples:
    if isinstance(data, NpzFile):
        if data.zip is None:
            raise request.error("is an .npz file that has been closed; give its path")
        return archive_samples(data.zip, request)
    if _is_text(data, request):
        return _text_samples(data, None, request)
    if isinstance(data, tuple) and len(data) in (2, 3) and _is_text(data[0], request):
        return _text_samples(data[0], data[1], request)
    if isinstance(data, list | tuple) and data:
        return _sequence_samples(data, request)
    if isinstance(data, Mapping) or is_array(data):
        return array_samples(to_batch(data, None, request), request)
    return Samples(_checked_batches(_stream(data, request), request), request.purpose)


def _is_text(data: Any, request: ReadRequest) -> bool:
    """Return whether `data` is strings that need a tokenizer. Raises if the model has none."""
    is_flat = isinstance(data, list | tuple) or getattr(data, "ndim", None) == 1
    if not (is_flat and isinstance(next(iter(data), None), str)):
        return False
    if request.model.input_spec.tokenizer is not None:
        return True
    if hasattr(data, "ndim") or len(request.input_names) != 1 or _runs_on(data, request):
        return False
    raise request.lacks("text", "tokenizer")


def _text_samples(texts: Any, labels: Any, request: ReadRequest) -> Samples:
    if not (isinstance(labels, list) and len(labels) == len(texts)):  # Its rows may be ragged.
        labels = matching_labels(as_labels(labels, request), len(texts), request)
    given = [None] * len(texts) if labels is None else [np.asarray(y).tolist() for y in labels]
    rows = []
    for index, (text, label) in enumerate(zip(texts, given, strict=True)):
        if not isinstance(text, str):
            raise request.error_at(f"item {index}", "is not a string, as the first is")
        rows.append(TextRow(f"item {index}", text, label=label))
    return row_samples(lambda: rows, text_encoder(request))


def _sequence_samples(parts: Sequence[Any], request: ReadRequest) -> Samples:
    """Read a list or tuple of numbers, of several inputs, of inputs and labels, or of batches."""
    if _is_one_input_each(parts, request):
        return array_samples(to_batch(parts, None, request), request)
    if isinstance(parts, tuple) and len(parts) <= max(len(request.input_names), 1) + 2:
        return array_samples(tuple_to_batch(parts, request), request)
    if is_array(parts):
        return array_samples(to_batch(parts, None, request), request)
    batches = _checked_batches(parts, request)
    if (first := next(batches, None)) is None:
        raise request.error("is empty")
    batching = partial(in_batches_of, batch_size(first.inputs, request))
    return Samples(chain([first], batches), request.purpose, batching)


def _is_one_input_each(parts: Sequence[Any], request: ReadRequest) -> bool:
    """Return whether `parts` holds one array for each of the model's inputs."""
    if names := request.model.input_spec.names:
        if len(request.input_names) == 1:
            return False
        is_nested = len(request.input_names) > len(names)
        is_flat = all(map(is_array, parts))
        return len(parts) == len(names) and (is_flat or (is_nested and isinstance(parts, list)))
    return _runs_on(parts, request)


def _runs_on(inputs: Any, request: ReadRequest) -> bool:
    """Return whether the model accepts `inputs`, by running it on their first rows."""
    try:
        whole = to_batch(inputs, None, request)
        count_samples(whole.inputs, request)
        first = whole.rows(slice(batch_size(whole.inputs, request)))
        request.model.run(map_arrays(lambda x: np.asarray(tf.constant(x)), first.inputs))
    except Exception:  # A user's `call` can fail in any way.
        return False
    return True


def _checked_batches(elements: Iterable[Any], request: ReadRequest) -> Iterator[Batch]:
    for element in elements:
        if isinstance(element, str):
            raise request.error("yields single strings; give a list of all of them")
        # As in `predict`, a tuple is (inputs, labels, weights). A DataLoader makes it a list.
        is_list = isinstance(element, list) and not is_array(element)
        from_torch = is_list and hasattr(tf.nest.flatten(element)[0], "detach")
        if isinstance(element, tuple) or from_torch:
            batch = tuple_to_batch(element, request)
        else:
            batch = to_batch(element, None, request)
        if batch.size:
            yield checked(batch, request)


def _stream(data: Any, request: ReadRequest) -> Iterable[Any]:
    """Return the batches of a dataset or an iterator, up to a limit if its length is unknown."""
    if isinstance(data, tf.data.Dataset):
        if data.cardinality() == tf.data.INFINITE_CARDINALITY:
            raise request.error("never ends; limit it with .take(batches)")
        return _capped(data, request) if data.cardinality() < 0 else data
    if hasattr(data, "num_batches") and hasattr(data, "__getitem__"):  # Keras's PyDataset
        if data.num_batches is None:
            return _capped(map(data.__getitem__, range(_MAX_BATCHES + 1)), request)
        return map(data.__getitem__, range(data.num_batches))
    if not isinstance(data, Iterable):
        raise request.error(
            "must be a path, an array of samples, a list or dict of such arrays, or batches, "
            f"such as a tf.data.Dataset; found {type(data).__name__}"
        )
    return data if _has_length(data) else _capped(data, request)


def _has_length(data: Any) -> bool:
    try:
        return isinstance(data, Sized) and len(data) >= 0
    except TypeError:  # A DataLoader has a length only if its dataset has.
        return False


def _capped(elements: Iterable[Any], request: ReadRequest) -> Iterator[Any]:
    size = 0
    for count, element in enumerate(elements):
        if count == _MAX_BATCHES or size >= _MAX_BYTES:
            warn(
                f"{request.source} has no known end, so only its first {count:,} batches are "
                "used; give it a length, or limit it with itertools.islice or .take"
            )
            return
        yield element
        size += sum(_bytes_of(leaf) for leaf in tf.nest.flatten(element))


def _bytes_of(leaf: Any) -> int:
    array = leaf.numpy() if isinstance(leaf, tf.Tensor) else leaf
    return int(getattr(array, "nbytes", 8))
