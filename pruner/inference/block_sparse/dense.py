"""A Dense layer that stores and multiplies only the kept blocks of its kernel."""

from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from pruner.inference.block_sparse.base import BlockSparseLayer


@keras.saving.register_keras_serializable("pruner")
class BlockSparseDense(BlockSparseLayer):
    """`activation(x @ kernel + bias)` for a block-sparse kernel. Make one with `from_dense`."""

    replaces = (keras.layers.Dense,)

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.supports_masking = True

    def build(self, input_shape: Sequence[Any]) -> None:
        self.input_spec = keras.InputSpec(min_ndim=2, axes={-1: input_shape[-1]})
        self._add_weights(input_shape[-1], [self.units])

    def call(self, inputs: tf.Tensor) -> tf.Tensor:
        if isinstance(inputs, tf.SparseTensor):
            inputs = tf.sparse.to_dense(inputs)
        return self._apply(inputs, self.compute_output_shape(keras.ops.shape(inputs)))

    def compute_output_shape(self, input_shape: Sequence[Any]) -> tuple[Any, ...]:
        return (*input_shape[:-1], self.units)

    @property
    def kernel(self) -> tf.Tensor:
        """The dense layer's kernel, which is put together anew each time that it is read."""
        return self._matrix()
