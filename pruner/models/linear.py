"""Describes dense layers, einsums and convolutions as plain matrix products.

A layer's *form* turns its input into `rows` of `[groups, rows, features]`, and its kernel into
`matrices` of `[groups, features, outputs]`, so that `rows @ matrices` is its output before the
bias. A row is one input vector: that of a sample, a token, or one position of a convolution's
window. There is one group, except in a grouped convolution or an einsum with a kernel for each
position. Two forms compare equal if they make the same rows from the same input.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import tensorflow as tf

from pruner.masks.blocks import from_view, to_view
from pruner.ops import extract_volume_patches
from pruner.weights.layout import view_shape

_PATCH_VALUES = 1 << 24


@dataclass(frozen=True)
class Projection:
    """The form of a dense layer or an einsum."""

    groups: int
    features: int
    to_rows: str
    """The einsum that orders the input's axes as groups, rows, features."""
    layout: str = field(compare=False)
    """A letter for each axis of the kernel: `s` for groups, `i` for features, `o` for outputs."""
    outputs_last: bool = field(compare=False)
    """Whether a reshape alone turns the matrix product into the layer's output."""

    def pieces(self, x: tf.Tensor) -> list[slice]:
        """Return the slices of a batch to turn into rows at a time. Here that is all of it."""
        return [slice(None)]

    def rows(self, x: tf.Tensor) -> tf.Tensor:
        """Reshape the layer's input to `[groups, rows, features]`."""
        return tf.reshape(tf.einsum(self.to_rows, x), [self.groups, -1, self.features])

    def matrices(self, kernel: tf.Tensor) -> tf.Tensor:
        """Reshape the stored kernel to `[groups, features, outputs]`."""
        return to_view(kernel, self.layout)

    def kernel(self, matrices: tf.Tensor, like: tf.Tensor) -> tf.Tensor:
        """Undo `matrices`, which gives a kernel in the shape of `like`."""
        return from_view(matrices, like, self.layout)


@dataclass(frozen=True)
class Convolution:
    """The form of a convolution over one to three axes. Its rows are patches (im2col)."""

    groups: int
    features: int
    window: tuple[int, ...]
    strides: tuple[int, ...]
    rates: tuple[int, ...]
    padding: str | tuple[tuple[int, int], ...]
    """One of "valid", "same", "causal", or else the zeros before and after each axis."""
    outputs_last: bool
    kernel_outputs_first: bool = False
    """Whether the kernel is stored as in torch: outputs, inputs, then the window."""

    def pieces(self, x: tf.Tensor) -> list[slice]:
        """Return the slices of a batch to turn into rows at a time, as patches take much memory."""
        step = max(1, _PATCH_VALUES // math.prod([*x.shape[1:], *self.window]))
        return [slice(start, start + step) for start in range(0, len(x), step)]

    def rows(self, x: tf.Tensor) -> tf.Tensor:
        """Extract the patches of the layer's input, as `[groups, rows, features]`."""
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
        """Yield the zeros that the convolution adds before and after each axis.

        Extracting patches with `SAME` would pad differently where the stride skips inputs.
        """
        if not isinstance(self.padding, str):
            yield from self.padding
            return
        axes = zip(lengths, self.window, self.strides, self.rates, strict=True)
        for length, size, stride, rate in axes:
            reach = (size - 1) * rate
            total = max(reach - (length - 1) % stride, 0)
            yield (reach, 0) if self.padding == "causal" else (total // 2, total - total // 2)

    def matrices(self, kernel: tf.Tensor) -> tf.Tensor:
        """Reshape the stored kernel to `[groups, features, outputs]`."""
        if self.kernel_outputs_first:
            kernel = tf.transpose(kernel, [*range(2, kernel.ndim), 1, 0])
        return tf.transpose(tf.reshape(kernel, [self.features, self.groups, -1]), [1, 0, 2])

    def kernel(self, matrices: tf.Tensor, like: tf.Tensor) -> tf.Tensor:
        """Undo `matrices`, which gives a kernel in the shape of `like`."""
        kernel = tf.transpose(matrices, [1, 0, 2])
        if not self.kernel_outputs_first:
            return tf.reshape(kernel, like.shape)
        outputs, inputs, *window = like.shape
        rank = len(window)
        return tf.transpose(
            tf.reshape(kernel, [*window, inputs, outputs]), [rank + 1, rank, *range(rank)]
        )


LinearForm = Projection | Convolution


def einsum_form(inputs: str, kernel: str, outputs: str, shape: tuple[int, ...]) -> Projection:
    """Return the form of the einsum `inputs,kernel->outputs`, for a kernel of `shape`."""
    layout = "".join("i" if a not in outputs else "s" if a in inputs else "o" for a in kernel)
    positions, summed, produced = (
        "".join(axis for axis, kind in zip(kernel, layout, strict=True) if kind == letter)
        for letter in "sio"
    )
    samples = "".join(axis for axis in outputs if axis not in kernel)
    groups, features, _ = view_shape(shape, layout)
    to_rows = f"{inputs}->{positions}{samples}{summed}"
    return Projection(groups, features, to_rows, layout, outputs == samples + produced)


def gradient_rows(
    gradient: tf.Tensor, groups: int, outputs: int, gain: tf.Tensor | None
) -> tf.Tensor:
    """Reshape the gradient of an op's output to `[groups, rows, outputs / groups]`, in float32.

    The last axis of `gradient` has the size `outputs`. If the model multiplies the op's output by
    `gain`, one factor for each output, the result is the gradient with respect to that product.
    """
    rows = tf.reshape(tf.cast(gradient, tf.float32), [-1, outputs])
    if gain is not None:
        rows = tf.math.divide_no_nan(rows, tf.reshape(tf.cast(gain, tf.float32), [-1]))
    return tf.transpose(tf.reshape(rows, [-1, groups, outputs // groups]), [1, 0, 2])
