"""Reads and writes tensors as nested lists in JSON."""

import json
from collections import Counter
from collections.abc import Mapping
from itertools import chain
from typing import Any

import ml_dtypes
import numpy as np
import orjson
from fastapi import Response
from numpy.typing import NDArray

from pruner.api.settings import Settings
from pruner.errors import PrunerError
from pruner.recipes.validation import shorten
from pruner.weights.tensors import FLOAT_TYPES

JSON = "application/json"
DTYPES = (*FLOAT_TYPES, *(f"{u}int{bits}" for u in ("", "u") for bits in (8, 16, 32, 64)), "bool")

_KIND_NAMES = {
    str: "text",
    type(None): "null",
    dict: "an object",
    bool: "true or false",
    int: "a number",
    float: "a number",
}


def parse_object(body: bytes) -> dict[str, Any]:
    # Unlike orjson, `json` reads a byte-order mark, UTF-16 and NaN, and shows repeated keys.
    try:
        document = json.loads(body, object_pairs_hook=_without_repeats)
    except RecursionError:
        raise PrunerError("the JSON has too many levels of nesting") from None
    except PrunerError:
        raise
    except ValueError as error:
        raise PrunerError(f"the body is not valid JSON: {error}") from None
    if not isinstance(document, dict):
        raise PrunerError("the body must be a JSON object that holds the tensor and its options")
    return document


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members = dict(pairs)
    if len(members) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise PrunerError(f"the key {shorten(key)} is given twice")
    return members


def to_array(name: str, nested: Any, dtype: str, settings: Settings) -> NDArray[Any]:
    """Convert nested lists strictly. NumPy alone would read "1", null and true as numbers."""
    shape: list[int] = []
    values = [nested]
    while list in (kinds := set(map(type, values))):
        if len(kinds) > 1:
            raise PrunerError(f"{name} is ragged: lists and values mix at depth {len(shape)}")
        first, *others = sorted(set(map(len, values)))
        if others:
            raise PrunerError(
                f"{name} is ragged: axis {len(shape)} has {first} or {others[-1]} items"
            )
        shape.append(first)
        settings.check_rank(name, len(shape))
        values = list(chain.from_iterable(values))

    if wrong := kinds - ({bool} if dtype == "bool" else {int, float}):
        found = min(_KIND_NAMES[kind] for kind in wrong)
        raise PrunerError(f"{name} holds {found}, which does not fit dtype {dtype}")
    return _convert(name, values, dtype).reshape(shape)


def _convert(name: str, values: list[Any], dtype: str) -> NDArray[Any]:
    message = f"{name} holds NaN, infinity or a number that does not fit dtype {dtype}"
    try:
        with np.errstate(over="ignore", invalid="ignore"):
            if dtype in FLOAT_TYPES:
                array = np.array(values, np.float64).astype(dtype)
                fits = np.isfinite(array).all()
            else:
                array = np.array(values, dtype)
                fits = array.tolist() == values
    except (OverflowError, ValueError):
        raise PrunerError(message) from None
    if not fits:
        raise PrunerError(message)
    return array


def json_reply(name: str, array: NDArray[Any], scalars: Mapping[str, Any]) -> Response:
    if array.dtype != np.bool_ and not np.isfinite(array).all():
        raise PrunerError(
            "the result holds NaN or infinity, which JSON cannot; accept application/x-npy"
        )
    if array.dtype == ml_dtypes.bfloat16:
        array = array.astype(np.float32)
    reply = {name: array if array.ndim else array[()], **scalars, "shape": array.shape}
    return Response(orjson.dumps(reply, option=orjson.OPT_SERIALIZE_NUMPY), media_type=JSON)
