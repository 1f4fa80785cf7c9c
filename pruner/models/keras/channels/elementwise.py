"""Rules that say how channels pass through elementwise ops: activations, dropout, sums, gates."""

from collections.abc import Sequence

import keras
import numpy as np

from pruner.models.keras.channels.rules import Axes, LayerCall, NotUnderstoodError, rule

_ELEMENTWISE = """
    celu elu exponential gelu hard_shrink hard_sigmoid hard_silu hard_tanh leaky_relu linear
    log_sigmoid mish relu relu6 selu sigmoid silu soft_shrink softplus softsign sparse_plus
    sparse_sigmoid squareplus tanh tanh_shrink
"""
_OVER_THE_LAST_AXIS = "softmax log_softmax sparsemax"


def activated(call: LayerCall, axes: Axes) -> Axes:
    """Return the channels of an output after the layer's `activation`."""
    if _is_one_of(call.layer.activation, _OVER_THE_LAST_AXIS):
        call.keep_whole(axes[-1:], "normalises over it")
    elif not _is_one_of(call.layer.activation, _ELEMENTWISE):
        call.keep_whole(axes, "has an activation that may mix channels")
    return axes


def _is_one_of(function: object, names: str) -> bool:
    modules = keras.activations, keras.ops
    return any(function is getattr(m, name, None) for m in modules for name in names.split())


@rule("Activation")
def activation(call: LayerCall) -> Axes:
    return activated(call, call.input)


@rule(
    """ActivityRegularization ELU GaussianDropout GaussianNoise Identity LeakyReLU ReLU
    SpatialDropout1D SpatialDropout2D SpatialDropout3D""",
    ops="""Abs Absolute Cast Celu Copy Cos Elu Erf Exp Expm1 Gelu HardShrink HardSigmoid HardSilu
    HardTanh LeakyRelu Log Log1p LogSigmoid Mish Negative ReLU Reciprocal Relu Relu6 Rsqrt Selu
    Sigmoid Sign Silu Sin SoftShrink Softplus Softsign SparsePlus SparseSigmoid Sqrt Square
    Squareplus StopGradient Tanh TanhShrink""",
)
def unchanged(call: LayerCall) -> Axes:
    return call.input


@rule("PReLU")
def prelu(call: LayerCall) -> Axes:
    call.broadcasts("alpha", call.input)
    return call.input


@rule("Dropout AlphaDropout")
def dropout(call: LayerCall) -> Axes:
    if shape := call.layer.noise_shape:
        sizes = zip(shape, call.input[-len(shape) :], strict=True)
        call.counts_in_config(
            noise_shape=tuple(size if size in (None, 1) else axis for size, axis in sizes)
        )
    return call.input


@rule("Rescaling")
def rescaling(call: LayerCall) -> Axes:
    return _with_scalars(call, call.layer.scale, call.layer.offset)


@rule(ops="Clip")
def clip(call: LayerCall) -> Axes:
    return _with_scalars(call, call.layer.x_min, call.layer.x_max)


def _with_scalars(call: LayerCall, *constants: object) -> Axes:
    if not all(map(np.isscalar, constants)):
        raise NotUnderstoodError("holds constants that may differ between channels")
    return call.input


@rule(
    ops="""Add Divide DivideNoNan Equal Greater GreaterEqual Less LessEqual Maximum Minimum
    Multiply NotEqual Power Subtract TrueDivide"""
)
def arithmetic(call: LayerCall) -> Axes:
    return _broadcast(call, [call.argument(name) for name in call.arguments], pad_at=0)


@rule(ops="Where")
def where(call: LayerCall) -> Axes | list[Axes]:
    if sum(value is not None for value in call.arguments.values()) < 3:
        raise NotUnderstoodError("turns values into indices")
    return arithmetic(call)


@rule("Add Average Maximum Minimum Multiply Subtract")
def merge(call: LayerCall) -> Axes:
    """Unlike NumPy, these layers give a tensor of lower rank its new axes after the batch."""
    return _broadcast(call, call.inputs, pad_at=1)


def _broadcast(call: LayerCall, operands: Sequence[Axes], pad_at: int) -> Axes:
    """Join the operands' axes. One of lower rank gets new axes at the index `pad_at`."""
    rank = max(map(len, operands))
    padded = [(*x[:pad_at], *[None] * (rank - len(x)), *x[pad_at:]) for x in operands]
    output = []
    for column in zip(*padded, strict=True):
        axes = [axis for axis in column if axis is not None]
        output.append(call.join(*([axis for axis in axes if len(axis) != 1] or axes)))
    return tuple(output)
