"""An EinsumDense layer that stores and multiplies only the kept blocks of its kernel."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import keras
import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from pruner.inference.block_sparse.base import BlockSparseLayer

Axes = list[str]


@dataclass(frozen=True)
class _Equation:
    """The name of each axis of an einsum's input, kernel and output."""

    input: Axes
    kernel: Axes
    output: Axes

    @classmethod
    def parse(cls, equation: str, input_rank: int) -> Self:
        """Split an equation such as `...b,bc->...c`. The axes of `...` are named by number."""
        terms = equation.replace(" ", "").replace("...", ".").replace("->", ",").split(",")
        numbered = [str(number) for number in range(input_rank - len(terms[0]) + 1)]
        return cls(
            *([axis for x in term for axis in (numbered if x == "." else [x])] for term in terms)
        )

    @property
    def summed(self) -> Axes:
        """The axes that make up the matrix's inputs."""
        return [axis for axis in self.kernel if axis in self.input]

    @property
    def new(self) -> Axes:
        """The axes that make up the matrix's outputs."""
        return [axis for axis in self.kernel if axis not in self.input]

    @property
    def carried(self) -> Axes:
        """The axes that pass from the input to the output, such as the batch and the tokens."""
        return [axis for axis in self.input if axis not in self.kernel]

    @property
    def is_one_matrix_product(self) -> bool:
        repeats = any(len(set(axes)) < len(axes) for axes in (self.input, self.kernel))
        has_other_axes = sorted(self.output) != sorted(self.carried + self.new)
        return bool(self.summed and self.new) and not (repeats or has_other_axes)


@keras.saving.register_keras_serializable("pruner")
class BlockSparseEinsumDense(BlockSparseLayer):
    """Stands in for an `EinsumDense` that is one matrix product, as attention's projections are.

    The kernel's summed axes are merged into the matrix's inputs, and the others into its outputs.
    """

    replaces = (keras.layers.EinsumDense,)

    def __init__(
        self,
        *,
        equation: str,
        kernel_shape: Sequence[int],
        bias_shape: Sequence[int],
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.equation = equation
        self.kernel_shape, self.bias_shape = tuple(kernel_shape), tuple(bias_shape)

    @classmethod
    def why_not(cls, dense: Any) -> str | None:
        if reason := super().why_not(dense):
            return reason
        if not _equation_of(dense).is_one_matrix_product:
            return f"its equation {dense.equation} is not a product with one matrix"
        return None

    @classmethod
    def matrix_of(cls, dense: keras.Layer) -> NDArray[Any]:
        axes, kernel = _equation_of(dense), keras.ops.convert_to_numpy(dense.kernel)
        kernel = np.transpose(kernel, [axes.kernel.index(x) for x in axes.summed + axes.new])
        return np.reshape(kernel, (math.prod(kernel.shape[: len(axes.summed)]), -1))

    @classmethod
    def _arguments_from(cls, dense: keras.Layer) -> dict[str, Any]:
        return {
            "equation": dense.equation,
            "kernel_shape": tuple(dense.kernel.shape),
            "bias_shape": () if dense.bias is None else tuple(dense.bias.shape),
        }

    def build(self, input_shape: Sequence[Any]) -> None:
        axes = self._axes = _Equation.parse(self.equation, len(input_shape))
        sizes = {axes.input.index(axis): self._sizes([axis])[0] for axis in axes.summed}
        self.input_spec = keras.InputSpec(ndim=len(input_shape), axes=sizes)
        self._add_weights(math.prod(sizes.values()), self.bias_shape)

    def call(self, inputs: tf.Tensor, training: bool | None = None) -> tf.Tensor:
        axes = self._axes
        x = _transpose(inputs, axes.input, axes.carried + axes.summed)
        shape = [*keras.ops.shape(x)[: len(axes.carried)], *self._sizes(axes.new)]
        has_bias_for_each_unit = list(self.bias_shape) == self._sizes(axes.new)
        if axes.output == axes.carried + axes.new and (has_bias_for_each_unit or not self.use_bias):
            return self._apply(x, shape)
        y = tf.reshape(self._product(x), shape)
        y = _transpose(y, axes.carried + axes.new, axes.output)
        return self.activation(y + self.bias if self.use_bias else y)

    def compute_output_shape(self, input_shape: Sequence[Any]) -> tuple[Any, ...]:
        axes = _Equation.parse(self.equation, len(input_shape))
        sizes = dict(zip(axes.input + axes.kernel, [*input_shape, *self.kernel_shape], strict=True))
        return tuple(sizes[axis] for axis in axes.output)

    @property
    def kernel(self) -> tf.Tensor:
        """The dense layer's kernel, which is put together anew each time that it is read."""
        order = self._axes.summed + self._axes.new
        return _transpose(tf.reshape(self._matrix(), self._sizes(order)), order, self._axes.kernel)

    def _sizes(self, kernel_axes: Axes) -> list[int]:
        return [self.kernel_shape[self._axes.kernel.index(axis)] for axis in kernel_axes]

    def get_config(self) -> dict[str, Any]:
        return {
            **super().get_config(),
            "equation": self.equation,
            "kernel_shape": list(self.kernel_shape),
            "bias_shape": list(self.bias_shape),
        }


def _equation_of(dense: keras.layers.EinsumDense) -> _Equation:
    return _Equation.parse(dense.equation, dense.input_spec.ndim)


def _transpose(x: tf.Tensor, axes: Axes, wanted: Axes) -> tf.Tensor:
    return x if axes == wanted else tf.transpose(x, [axes.index(axis) for axis in wanted])
