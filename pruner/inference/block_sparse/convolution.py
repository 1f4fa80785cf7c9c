"""A 1×1 convolution that stores and multiplies only the kept blocks of its kernel."""

from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from pruner.inference.block_sparse.base import BlockSparseLayer


@keras.saving.register_keras_serializable("pruner")
class BlockSparseConv(BlockSparseLayer):
    """Stands in for a `Conv1D`, `Conv2D` or `Conv3D` whose window is one position.

    Such a convolution is a Dense layer over the channels, at every `strides`-th position. Its
    padding and dilation have no effect.
    """

    replaces = (keras.layers.Conv1D, keras.layers.Conv2D, keras.layers.Conv3D)

    def __init__(self, *, strides: Sequence[int], data_format: str, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.strides, self.data_format = tuple(strides), data_format
        self.filters, self.kernel_size = self.units, (1,) * len(strides)

    @classmethod
    def why_not(cls, dense: Any) -> str | None:
        if reason := super().why_not(dense):
            return reason
        if max(dense.kernel_size) > 1:
            return "its window is larger than 1×1"
        return "it is a grouped convolution" if dense.groups > 1 else None

    @classmethod
    def _arguments_from(cls, dense: keras.Layer) -> dict[str, Any]:
        return {"strides": dense.strides, "data_format": dense.data_format}

    def build(self, input_shape: Sequence[Any]) -> None:
        axis = self._channel_axis
        self.input_spec = keras.InputSpec(
            min_ndim=len(self.strides) + 2, axes={axis: input_shape[axis]}
        )
        self._add_weights(input_shape[axis], [self.units])

    def call(self, inputs: tf.Tensor) -> tf.Tensor:
        x = inputs if self._channel_axis == -1 else keras.ops.moveaxis(inputs, 1, -1)
        if max(self.strides) > 1:
            x = x[(..., *(slice(None, None, stride) for stride in self.strides), slice(None))]
        shape = [*keras.ops.shape(x)[:-1], self.units]
        if self._channel_axis == -1:
            return self._apply(x, shape)
        y = tf.reshape(self._product(x), shape)
        # As in Keras, an activation such as softmax acts on the last axis of the final layout.
        return self.activation(keras.ops.moveaxis(y + self.bias if self.use_bias else y, -1, 1))

    def compute_output_shape(self, input_shape: Sequence[Any]) -> tuple[Any, ...]:
        shape = list(input_shape)
        first = len(shape) - len(self.strides) - (self._channel_axis == -1)
        for axis, stride in enumerate(self.strides, first):
            shape[axis] = shape[axis] and -(-shape[axis] // stride)
        shape[self._channel_axis] = self.units
        return tuple(shape)

    @property
    def kernel(self) -> tf.Tensor:
        """The dense layer's kernel, which is put together anew each time that it is read."""
        return self._matrix()[(None,) * len(self.strides)]

    @property
    def _channel_axis(self) -> int:
        return -1 if self.data_format == "channels_last" else 1

    def get_config(self) -> dict[str, Any]:
        added = {"strides": list(self.strides), "data_format": self.data_format}
        return {**super().get_config(), **added}
