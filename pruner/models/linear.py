"""Layers as matrix products: `rows(input) @ matrices(kernel)` is the output before the bias.

Rows are `[groups, samples, features]` and matrices `[groups, features, outputs]`. There is one
group, except in a grouped convolution or an einsum with a kernel for each position. Two forms
that are equal make the same rows from the same input.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import keras
import tensorflow as tf
from keras.layers import Conv1D, Conv2D, Conv3D, Dense, EinsumDense

from pruner.masks.blocks import from_view, to_view
from pruner.models.keras.weights import ModelWeight
from pruner.ops import extract_volume_patches
from pruner.weights.layout import view_shape

_PATCH_VALUES = 1 << 24


@dataclass(frozen=True)
class Projection:
    """A Dense or EinsumDense layer."""

    groups: int
    features: int
    to_rows: str
    """The einsum that orders the input's axes as groups, samples, features."""
    layout: str = field(compare=False)
    outputs_last: bool = field(compare=False)
    """The layer's output is the matrix product, reshaped."""

    def pieces(self, x: tf.Tensor) -> list[slice]:
        return [slice(None)]

    def rows(self, x: tf.Tensor) -> tf.Tensor:
        return tf.reshape(tf.einsum(self.to_rows, x), [self.groups, -1, self.features])

    def matrices(self, kernel: tf.Tensor) -> tf.Tensor:
        return to_view(kernel, self.layout)

    def kernel(self, matrices: tf.Tensor, like: tf.Tensor) -> tf.Tensor:
        return from_view(matrices, like, self.layout)


@dataclass(frozen=True)
class Convolution:
    """A convolution over one to three axes."""

    groups: int
    features: int
    window: tuple[int, ...]
    strides: tuple[int, ...]
    rates: tuple[int, ...]
    padding: str
    outputs_last: bool

    def pieces(self, x: tf.Tensor) -> list[slice]:
        """Parts of a batch to take one at a time: patches are many times larger than `x`."""
        step = max(1, _PATCH_VALUES // math.prod([*x.shape[1:], *self.window]))
        return [slice(start, start + step) for start in range(0, len(x), step)]

    def rows(self, x: tf.Tensor) -> tf.Tensor:
        if not self.outputs_last:
            x = tf.transpose(x, [0, *range(2, x.ndim), 1])
        if self.padding != "valid":
            x = tf.pad(x, [(0, 0), *self._margins(x.shape[1:-1]), (0, 0)])
        flat = (1,) * (3 - len(self.window))
        patches = extract_volume_patches(
            tf.reshape(x, [len(x), *flat, *x.shape[1:]]),
            flat + self.window,
            flat + self.strides,
            "VALID",
            flat + self.rates,
        )
        positions = math.prod(self.window)
        patches = tf.reshape(patches, [-1, positions, self.groups, self.features // positions])
        return tf.reshape(tf.transpose(patches, [2, 0, 1, 3]), [self.groups, -1, self.features])

    def _margins(self, lengths: Sequence[int]) -> Iterator[tuple[int, int]]:
        """A convolution's padding. `SAME` patches differ from it where strides skip inputs."""
        axes = zip(lengths, self.window, self.strides, self.rates, strict=True)
        for length, size, stride, rate in axes:
            reach = (size - 1) * rate
            total = max(reach - (length - 1) % stride, 0)
            yield (reach, 0) if self.padding == "causal" else (total // 2, total - total // 2)

    def matrices(self, kernel: tf.Tensor) -> tf.Tensor:
        return tf.transpose(tf.reshape(kernel, [self.features, self.groups, -1]), [1, 0, 2])

    def kernel(self, matrices: tf.Tensor, like: tf.Tensor) -> tf.Tensor:
        return tf.reshape(tf.transpose(matrices, [1, 0, 2]), like.shape)


LinearForm = Projection | Convolution


def linear_form(weight: ModelWeight) -> LinearForm | None:
    """The form of a kernel's layer, or None if that layer may compute anything else with it."""
    layer, shape = weight.layer, weight.info.shape
    if weight.info.role != "kernel" or getattr(layer, "kernel", None) is not weight.variable:
        return None
    if _behaves_as(layer, Dense):
        return Projection(1, shape[0], "...i->...i", "io", outputs_last=True)
    if _behaves_as(layer, EinsumDense):
        return _einsum_form(layer.equation, shape, str(weight.info.layout))
    if any(_behaves_as(layer, kind) for kind in (Conv1D, Conv2D, Conv3D)):
        return Convolution(
            layer.groups,
            math.prod(shape[:-1]),
            tuple(layer.kernel_size),
            tuple(layer.strides),
            tuple(layer.dilation_rate),
            layer.padding,
            outputs_last=layer.data_format == "channels_last",
        )
    return None


def output_bias(weight: ModelWeight) -> keras.Variable | None:
    """The bias of a layer with a linear form, if it has one value per output, in their order."""
    layer = weight.layer
    if isinstance(layer, EinsumDense):
        _, kernel, outputs = _subscripts(layer.equation)
        axes = [axis for axis in outputs if axis in (layer.bias_axes or "")]
        in_order = axes == [axis for axis in kernel if axis in outputs]
        return layer.bias if in_order and "s" not in str(weight.info.layout) else None
    return layer.bias


def _behaves_as(layer: keras.Layer, kind: type) -> bool:
    return isinstance(layer, kind) and all(
        getattr(type(layer), method, None) is getattr(kind, method, None)
        for method in ("call", "convolution_op")
    )


def _einsum_form(equation: str, shape: tuple[int, ...], layout: str) -> Projection:
    inputs, kernel, outputs = _subscripts(equation)
    positions, summed, made = (
        "".join(axis for axis, own in zip(kernel, layout, strict=True) if own == letter)
        for letter in "sio"
    )
    samples = "".join(axis for axis in outputs if axis not in kernel)
    groups, features, _ = view_shape(shape, layout)
    to_rows = f"{inputs}->{positions}{samples}{summed}"
    return Projection(groups, features, to_rows, layout, outputs == samples + made)


def _subscripts(equation: str) -> list[str]:
    return equation.replace(" ", "").replace("->", ",").split(",")
