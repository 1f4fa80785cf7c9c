"""Turns what `predict` takes, or an .npz file, into checked batches."""

import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np
import tensorflow as tf
from numpy.lib.npyio import NpzFile
from numpy.typing import NDArray

from pruner.errors import PrunerError
from pruner.models.spool import Spool

BATCH_SIZE = 32


def spool_batches(data: Any, spool: Spool) -> None:
    """Read `data` once into `spool`."""
    for batch in _from_dataset(data) if isinstance(data, tf.data.Dataset) else _from_arrays(data):
        spool.append(tf.nest.map_structure(lambda x: np.asarray(_checked_tensor(x)), batch))
    if not spool:
        raise PrunerError("the calibration data is empty")


def read_samples(path: str, inputs: Any) -> Any:
    """Read an .npz file that holds one array, or one under the name of each model input."""
    try:
        with Path(path).open("rb") as file, NpzFile(file) as archive:
            arrays = dict(archive)
    except OSError as error:
        raise PrunerError(f"calibration data {path} cannot be read: {error.strerror}") from error
    except (ValueError, EOFError, BadZipFile, zlib.error) as error:
        raise PrunerError(
            f"calibration data {path} is no .npz file of arrays: {error}; write it with np.savez"
        ) from error

    if inputs is None:
        return next(iter(arrays.values())) if len(arrays) == 1 else arrays
    names = tf.nest.flatten(inputs)
    if len(names) == len(arrays) == 1:
        names = list(arrays)
    if not set(names) <= set(arrays):
        raise PrunerError(
            f"calibration data {path} holds {list(arrays)}, but the model's inputs are {names}; "
            "save one array for each, under its name, and no labels"
        )
    return tf.nest.pack_sequence_as(inputs, [arrays[name] for name in names])


def _from_dataset(dataset: tf.data.Dataset) -> Iterator[Any]:
    if dataset.cardinality() == tf.data.INFINITE_CARDINALITY:
        raise PrunerError("the calibration dataset never ends; limit it with .take(batches)")
    for element in dataset:
        # As in `predict`, a tuple is (inputs, labels, weights).
        yield element[0] if isinstance(element, tuple) else element


def _from_arrays(data: Any) -> Iterator[Any]:
    def as_array(values: Any) -> NDArray[Any]:
        if not np.ndim(values):
            raise PrunerError(
                "calibration data must be an array of samples, a list or dict of such arrays, "
                f"or a tf.data.Dataset of batches; found {type(values).__name__}"
            )
        return np.asarray(values)

    arrays = [as_array(values) for values in tf.nest.flatten(data)]
    lengths = sorted({len(array) for array in arrays})
    if len(lengths) > 1:
        raise PrunerError(f"the calibration arrays differ in their number of samples: {lengths}")
    for start in range(0, sum(lengths), BATCH_SIZE):
        yield tf.nest.pack_sequence_as(data, [a[start : start + BATCH_SIZE] for a in arrays])


def _checked_tensor(values: Any) -> tf.Tensor:
    try:
        tensor = tf.convert_to_tensor(values)
    except (TypeError, ValueError) as error:
        raise PrunerError("calibration data must be dense arrays of numbers or text") from error
    if tensor.dtype.is_floating and not tf.reduce_all(tf.math.is_finite(tensor)):
        raise PrunerError("the calibration data holds NaN or infinity")
    return tensor
