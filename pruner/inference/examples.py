"""The inputs on which an export is checked, timed and calibrated."""

from contextlib import closing
from typing import Any

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from pruner.data import load_samples, thinned
from pruner.data.runnable import Inputs
from pruner.errors import PrunerError
from pruner.inference.arrays import Arrays
from pruner.models.protocol import Model

CHECKED = 8
_MOST_SAMPLES = 512
_UNKNOWN_AXIS = 32


def read_batches(samples: Any, model: Model) -> list[Inputs]:
    """Evenly spaced samples from a file or from Python data, if there are any."""
    if samples is None:
        return []
    with (
        closing(load_samples(samples, model, purpose="calibration")) as given,
        closing(thinned(given, _MOST_SAMPLES)) as chosen,
    ):
        return list(chosen.inputs)


def make_examples(inputs: Any, batches: list[Inputs]) -> list[Arrays]:
    """Cut `batches`, or else random values, into the smallest batches that `inputs` admit."""
    specs = tf.nest.flatten(inputs)
    size = max(spec.shape[0] or 1 for spec in specs)
    rows: list[tuple[NDArray[Any], ...]] = []
    for batch in batches or [[_random_values(spec, CHECKED * size) for spec in specs]]:
        rows += zip(*_fitted(tf.nest.flatten(batch), specs), strict=True)
    if len(rows) < size:
        raise PrunerError(f"the model takes batches of {size}, but there are {len(rows)} samples")
    names = [spec.name for spec in specs]
    return [
        dict(zip(names, map(np.stack, zip(*rows[start : start + size], strict=True)), strict=True))
        for start in range(0, len(rows) - size + 1, size)
    ]


def _fitted(arrays: list[NDArray[Any]], specs: list[tf.TensorSpec]) -> list[NDArray[Any]]:
    fit = len(arrays) == len(specs) and all(
        array.ndim
        and len(array) == len(arrays[0])
        and spec.shape[1:].is_compatible_with(array.shape[1:])
        and (spec.dtype == tf.string or array.dtype.kind not in "OSU")
        for spec, array in zip(specs, arrays, strict=True)
    )
    if not fit:
        wanted = ", ".join(f"{spec.dtype.name} {tuple(spec.shape)}" for spec in specs)
        found = ", ".join(f"{array.dtype.name} {array.shape}" for array in arrays)
        raise PrunerError(f"the model takes {wanted}, but a batch of the samples is {found}")
    return [x.astype(spec.dtype.as_numpy_dtype) for spec, x in zip(specs, arrays, strict=True)]


def _random_values(spec: tf.TensorSpec, rows: int) -> NDArray[Any]:
    shape = (rows, *(size or _UNKNOWN_AXIS for size in spec.shape[1:]))
    values = np.random.default_rng(0).random(shape)
    # Only 0 and 1 are sure to be valid as token ids and as masks.
    return values if spec.dtype.is_floating else values.round()
