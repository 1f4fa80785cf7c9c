"""Separates inputs from labels, and puts the inputs in the structure that the model takes."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from pruner.data.arrays import count_samples, not_dense_error
from pruner.data.batches import Batch, group_id
from pruner.data.columns import find_columns, simplified, warn_of_unread_columns
from pruner.data.request import DECODER_TOKENS, MASK, TOKENS, ReadRequest
from pruner.errors import PrunerError
from pruner.recipes.validation import shorten

_BERT_NAMES = {
    "attention_masks": MASK,
    "input_mask": MASK,
    "segment_ids": "token_type_ids",
    "label_ids": "labels",
}
"""What the original BERT code and its tutorials call some of transformers' arrays."""
_ANSWER_LABELS = ("start_positions", "end_positions")


def is_array(values: Any) -> bool:
    """Return whether `values` is one array. Nested lists of numbers or strings count as one."""
    if not isinstance(values, list | tuple):
        return hasattr(values, "shape")
    while isinstance(values, list | tuple) and values:
        values = values[0]
    return isinstance(values, int | float | str | bytes | np.generic | list | tuple)


def as_arrays(values: Any, request: ReadRequest) -> Any:
    """Convert tensors to NumPy arrays, keeping the dicts, lists and tuples that hold them."""
    if isinstance(values, Mapping):
        return {key: as_arrays(part, request) for key, part in values.items()}
    if isinstance(values, list | tuple) and not is_array(values):
        parts = [as_arrays(part, request) for part in values]
        return getattr(values, "_make", type(values))(parts)
    if hasattr(values, "detach"):  # torch, whose bfloat16 NumPy does not know.
        values = values.detach().cpu()
        values = values.float() if str(values.dtype) == "torch.bfloat16" else values
    if isinstance(values, tf.SparseTensor | tf.RaggedTensor):
        raise not_dense_error(request)
    try:
        return np.asarray(values)
    except (TypeError, ValueError) as error:
        raise not_dense_error(request) from error


def as_labels(labels: Any, request: ReadRequest) -> Any:
    try:
        return None if labels is None else as_arrays(labels, request)
    except PrunerError:
        if request.needs_valid_labels:
            raise
        return None


def to_batch(inputs: Any, labels: Any, request: ReadRequest) -> Batch:
    """Return a batch whose inputs have the model's structure, matched by name or by order."""
    labels = as_labels(labels, request)
    names = request.input_names
    if isinstance(inputs, list | tuple) and len(inputs) == len(names) > 1:
        arrays: Any = [as_arrays(part, request) for part in inputs]
    else:
        arrays = as_arrays(inputs, request)
    if not names:
        if not isinstance(arrays, dict):
            return Batch(arrays, labels)
        # A model that declares no inputs may read the labels too, so they stay in its dict.
        found = label_and_group_keys(arrays, request)
        if labels is None and "label" in found:
            labels = arrays[found["label"]]
        groups = arrays[found["group"]] if "group" in request.columns else None
        return Batch(arrays, labels, group_ids(groups, arrays, request))
    if isinstance(arrays, dict):
        named = dict_to_batch(arrays, request)
        return named if labels is None else named._replace(labels=labels)
    flat = tf.nest.flatten(arrays)
    if len(flat) == len(names):
        return Batch(tf.nest.pack_sequence_as(request.model.input_spec.names, flat), labels)
    raise request.error(
        f"has {len(flat)} of the arrays, but the model's inputs are {names}; "
        "give one for each, in a list or under their names in a dict"
    )


def tuple_to_batch(parts: Sequence[Any], request: ReadRequest) -> Batch:
    """Read `(inputs, labels, weights)`. Several inputs may be flat, as in `(a, b, labels)`."""
    count = len(request.input_names)
    if (
        request.input_names == [TOKENS]
        and len(parts) > 1
        and _is_mask_of(parts[0], parts[1], request)
    ):
        parts = [{TOKENS: parts[0], MASK: parts[1]}, *parts[2:]]
    if 1 < count <= len(parts) and all(map(is_array, parts[:count])):
        parts = [parts[:count], *parts[count:]]
    return to_batch(parts[0], parts[1] if len(parts) > 1 else None, request)


def _is_mask_of(tokens: Any, other: Any, request: ReadRequest) -> bool:
    """Return whether `other` is an attention mask, and not labels: it is 0 only at one token."""
    if not (
        MASK in request.model.input_spec.optional_names and is_array(tokens) and is_array(other)
    ):
        return False
    tokens, mask = as_arrays(tokens, request), as_labels(other, request)
    if np.shape(mask) != tokens.shape or tokens.ndim < 2 or not np.isin(mask, [0, 1]).all():
        return False
    return bool(mask.any(-1).all()) and len(np.unique(tokens[mask == 0])) <= 1


def dict_to_batch(arrays: dict[str, Any], request: ReadRequest) -> Batch:
    """Match arrays to the model's inputs by name. If there is one of each, any name will do."""
    structure, names = request.model.input_spec.names, request.input_names
    optional = request.model.input_spec.optional_names
    given = dict(arrays)
    for old, new in _BERT_NAMES.items() if MASK in optional else ():
        if old in given and new not in given and old not in (*optional, *request.columns.values()):
            given[new] = given.pop(old)
    found = label_and_group_keys(given, request)
    labels, groups = (given.pop(found.get(role, ""), None) for role in ("label", "group"))
    if labels is None and given.keys() - {*names} >= {*_ANSWER_LABELS}:
        labels = list(map(given.pop, _ANSWER_LABELS))
    if labels is not None and DECODER_TOKENS in set(names) - given.keys():
        given = _decoder_inputs(labels[:], request) | given
    if len(names) == len(given) == 1 and not given.keys() & set(optional):
        given = dict(zip(names, given.values(), strict=True))
    if not given.keys() >= set(names):
        count_samples(given, request)
        raise request.error(
            f"holds {shorten(list(arrays))}, but the model's inputs are {names}; give one array "
            "for each, under its name, and no labels except under the name `labels`"
        )
    warn_of_unread_columns(found, given.keys() - {*names, *optional}, request)
    inputs = tf.nest.pack_sequence_as(structure, [given[name] for name in names])
    if isinstance(inputs, dict):
        inputs |= {name: given[name] for name in optional if name in given}
    return Batch(inputs, labels, group_ids(groups, inputs, request))


def _decoder_inputs(labels: NDArray[Any], request: ReadRequest) -> dict[str, NDArray[Any]]:
    """Return what a decoder is fed to predict `labels`, or nothing if they are not its tokens."""
    shifted_right = request.model.input_spec.decoder_tokens
    if not shifted_right or np.ndim(labels) != 2 or labels.dtype.kind not in "iu":
        return {}
    # Only the padding at the end is hidden: a label of -100 before that still has a token to read.
    is_real = np.logical_or.accumulate(labels[:, ::-1] >= 0, axis=1)[:, ::-1]
    return {DECODER_TOKENS: shifted_right(labels), f"decoder_{MASK}": is_real.astype(np.int64)}


def label_and_group_keys(arrays: dict[str, Any], request: ReadRequest) -> dict[str, str]:
    """Return the keys of the arrays that hold the "label" and the "group", where there are any."""
    if unfit := request.columns.keys() - {"label", "group"}:
        raise request.error(f"holds arrays, so `columns` takes label and group, not {min(unfit)}")
    others = [key for key in arrays if isinstance(key, str) and key not in request.input_names]
    if "labels" in others and "label" not in request.columns:  # The usual name for arrays wins.
        others = [key for key in others if key == "labels" or simplified(key) != "label"]
    return find_columns(others if len(arrays) > 1 else [], ("label", "group"), request)


def group_ids(groups: Any, inputs: Any, request: ReadRequest) -> NDArray[np.int64] | None:
    """Convert an array with the name or number of each sample's group to ids of shape [samples]."""
    if groups is None:
        return None
    count = count_samples(inputs, request)
    if groups.shape not in ((count,), (count, 1)):
        raise request.error(f"has groups of shape {list(groups.shape)} for {count} samples")
    return np.fromiter(map(group_id, groups[:].ravel().tolist()), np.int64)
