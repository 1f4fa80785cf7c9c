"""Keras layers for the ops. Importing `pruner.ops` registers them, so saved models load."""

from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from pruner.ops._arguments import integers
from pruner.ops.patches import extract_volume_patches
from pruner.ops.tiling import expand_size, tile
from pruner.ops.windows import Sizes, read_windows

_registered = keras.saving.register_keras_serializable(package="pruner")


class _OpLayer(keras.layers.Layer):
    """A layer with no weights that calls an op with fixed arguments."""

    def __init__(self, op: Callable[..., tf.Tensor], arguments: dict[str, Any], **kwargs: Any):
        super().__init__(**kwargs)
        self._op = op
        self._arguments = arguments

    def call(self, inputs: tf.Tensor) -> tf.Tensor:
        return self._op(inputs, **self._arguments)

    def compute_output_shape(self, input_shape: Sequence[int | None]) -> tuple[int | None, ...]:
        with tf.Graph().as_default():
            return tuple(self.call(tf.raw_ops.Placeholder(dtype=tf.bool, shape=input_shape)).shape)

    def compute_output_spec(self, inputs: keras.KerasTensor) -> keras.KerasTensor:
        # Keras would assume floats, and a segmentation's labels are not.
        return keras.KerasTensor(self.compute_output_shape(inputs.shape), inputs.dtype)

    def get_config(self) -> dict[str, Any]:
        arguments = {name: np.asarray(value).tolist() for name, value in self._arguments.items()}
        return {**super().get_config(), **arguments}


@_registered
class Tile(_OpLayer):
    """`tile` as a layer. `reps` includes the batch axis, which a count of 1 leaves alone."""

    def __init__(self, reps: Sequence[int], **kwargs: Any) -> None:
        super().__init__(tile, {"reps": integers("Tile", "reps", reps)}, **kwargs)


@_registered
class ExpandSize(_OpLayer):
    """`expand_size` as a layer. `sizes` includes the batch axis, which -1 leaves alone."""

    def __init__(self, sizes: Sequence[int], **kwargs: Any) -> None:
        super().__init__(expand_size, {"sizes": integers("ExpandSize", "sizes", sizes)}, **kwargs)


@_registered
class ExtractVolumePatches(_OpLayer):
    """`extract_volume_patches` as a layer."""

    def __init__(
        self, ksizes: Sizes, strides: Sizes, padding: str, rates: Sizes = 1, **kwargs: Any
    ) -> None:
        read_windows("ExtractVolumePatches", ksizes, strides, padding, rates)
        arguments = {"ksizes": ksizes, "strides": strides, "padding": padding, "rates": rates}
        super().__init__(extract_volume_patches, arguments, **kwargs)
