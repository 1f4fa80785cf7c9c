"""The inputs on which an export is checked, timed and calibrated."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from pruner.errors import PrunerError
from pruner.inference.interpreter import Arrays

CHECKED = 8
MOST_CALIBRATED = 512
_UNKNOWN_AXIS = 32


def make_examples(inputs: Any, samples: Any) -> list[Arrays]:
    """Cut `samples`, or else random values, into the smallest batches that `inputs` admit."""
    specs = tf.nest.flatten(inputs)
    size = max(spec.shape[0] or 1 for spec in specs)
    if samples is None:
        arrays = [_random_values(spec, CHECKED * size) for spec in specs]
    else:
        arrays = [np.atleast_1d(values) for values in _in_order(samples, inputs)]
        _check_shapes([array.shape for array in arrays], specs, size)
    batches = len(arrays[0]) // size
    chosen = np.linspace(0, batches, min(batches, MOST_CALIBRATED), endpoint=False, dtype=int)
    return [
        {
            spec.name: array[start : start + size].astype(spec.dtype.as_numpy_dtype)
            for spec, array in zip(specs, arrays, strict=True)
        }
        for start in chosen * size
    ]


def _in_order(samples: Any, inputs: Any) -> list[Any]:
    """Match a mapping to the inputs by their keys or names, and anything else by position."""
    if not isinstance(samples, Mapping):
        return list(tf.nest.flatten(samples))
    names = [spec.name for spec in tf.nest.flatten(inputs)]
    if isinstance(inputs, Mapping) and set(inputs) <= set(samples):
        return list(tf.nest.flatten({key: samples[key] for key in inputs}))
    if len(names) == len(samples) == 1:
        return list(samples.values())
    if not set(names) <= set(samples):
        raise PrunerError(f"the samples are named {list(samples)}, but the inputs are {names}")
    return [samples[name] for name in names]


def _check_shapes(shapes: list[tuple[int, ...]], specs: list[tf.TensorSpec], size: int) -> None:
    fit = len(shapes) == len(specs) and all(
        spec.shape[1:].is_compatible_with(shape[1:]) and shape[0] == shapes[0][0] >= size
        for spec, shape in zip(specs, shapes, strict=True)
    )
    if not fit:
        wanted = [tuple(spec.shape) for spec in specs]
        raise PrunerError(f"samples must be a batch of arrays of shapes {wanted}")


def _random_values(spec: tf.TensorSpec, rows: int) -> NDArray[Any]:
    shape = (rows, *(size or _UNKNOWN_AXIS for size in spec.shape[1:]))
    values = np.random.default_rng(0).random(shape)
    # Only 0 and 1 are sure to be valid as token ids and as masks.
    return values if spec.dtype.is_floating else values.round()
