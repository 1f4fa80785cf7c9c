"""Runs a model on one batch, to see its layers' input shapes and to check the converted model."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from pruner.errors import PrunerError
from pruner.models.errors import cause_of
from pruner.models.keras.functional import declared_inputs

_MADE_UP_LENGTH = 32


def as_batch(samples: Any) -> Any:
    """Return `samples` as tensors in the same structure. Of a dataset, take the first inputs."""
    if isinstance(samples, tf.data.Dataset):
        samples = keras.utils.unpack_x_y_sample_weight(next(iter(samples), None))[0]
    leaves = keras.tree.flatten(samples)
    shapes: list[Any] = [getattr(leaf, "shape", ()) for leaf in leaves if leaf is not None]
    if not shapes or any(len(shape) == 0 or shape[0] == 0 for shape in shapes):
        raise PrunerError(
            "`samples` must be one batch with at least one sample: an array, several in the "
            "structure that the model takes, or a batched tf.data.Dataset"
        )
    return keras.tree.map_structure(lambda x: x if x is None else _as_tensor(x), samples)


def made_up_batch(model: keras.Model) -> Any:
    """Return a random batch for a model that declares its inputs. Integers are all 1."""
    generator = np.random.default_rng(0)

    def make(spec: keras.KerasTensor) -> tf.Tensor:
        shape = [spec.shape[0] or 1, *(size or _MADE_UP_LENGTH for size in spec.shape[1:])]
        is_float = keras.backend.is_float_dtype(spec.dtype)
        return tf.cast(generator.random(shape) if is_float else np.ones(shape), spec.dtype)

    return keras.tree.map_structure(make, declared_inputs(model))


def run(model: keras.Model, batch: Any) -> list[Any]:
    """Return the model's outputs as a flat list. Recurrent states and seeds do not move on."""
    try:
        with keras.StatelessScope():
            return list(keras.tree.flatten(model(batch, training=False)))
    except Exception as error:  # This runs the user's code.
        raise PrunerError(f"the model cannot run on the samples: {cause_of(error)}") from error


def input_shapes(
    model: keras.Model, batch: Any, layers: Iterable[keras.Layer]
) -> dict[int, list[tuple[int, ...]]]:
    """Run `model`, and return the shape of each input that `layers` got, by the layer's `id`."""
    shapes = defaultdict(list)

    def recording(layer: keras.Layer) -> Callable[..., Any]:
        def call(inputs: tf.Tensor, **kwargs: Any) -> Any:
            shapes[id(layer)].append(tuple(size or 1 for size in inputs.shape))
            return type(layer).call(layer, inputs, **kwargs)

        return call

    layers = list(layers)
    try:
        for layer in layers:
            layer.call = recording(layer)
        run(model, batch)
    finally:
        for layer in layers:
            del layer.call
    return dict(shapes)


def outputs_agree(expected: list[Any], actual: list[Any], tolerance: float) -> bool:
    """Return whether each float output is within `tolerance`, as a share of its norm."""
    for old, new in zip(expected, actual, strict=True):
        if isinstance(old, tf.Tensor) and old.dtype.is_floating:
            if old.shape != new.shape:
                return False
            is_finite = tf.math.is_finite(old)
            old, new = (tf.cast(y, "float64")[is_finite] for y in (old, new))
            if not tf.norm(new - old) <= tolerance * tf.norm(old):  # NaN fails too.
                return False
    return True


def _as_tensor(array: Any) -> tf.Tensor:
    return array if tf.is_tensor(array) else tf.constant(np.asarray(array))
