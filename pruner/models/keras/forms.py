"""Says which Keras layers are matrix products, and gives their forms (see `models/linear.py`)."""

import math

import keras
from keras import layers
from keras.layers import Conv1D, Conv2D, Conv3D, Dense, EinsumDense

from pruner.models.keras.weights import ModelWeight
from pruner.models.linear import Convolution, LinearForm, Projection, einsum_form

_CELLS = (layers.GRUCell, layers.LSTMCell, layers.SimpleRNNCell)
_RECURRENT = (layers.GRU, layers.LSTM, layers.RNN, layers.SimpleRNN)


def linear_form(weight: ModelWeight) -> LinearForm | None:
    """Return the form of a kernel's layer, or None unless it is known to be a matrix product."""
    layer, shape = weight.layer, weight.info.shape
    if weight.info.role != "kernel" or getattr(layer, "kernel", None) is not weight.variable:
        return None
    if _behaves_as(layer, Dense):
        return Projection(1, shape[0], "...i->...i", "io", outputs_last=True)
    if _is_in_recurrent_layer(weight):  # Its input kernel is applied to every step alike.
        return Projection(1, shape[0], "...i->...i", "io", outputs_last=False)
    if _behaves_as(layer, EinsumDense):
        inputs, kernel, outputs = _subscripts(layer.equation)
        return einsum_form(inputs, kernel, outputs, shape)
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


def applying_layer(weight: ModelWeight) -> keras.Layer:
    """Return the layer whose first argument holds all that a kernel is applied to in one call.

    That is the kernel's layer, or the recurrent layer or `TimeDistributed` that calls it in a loop.
    """
    is_looped = _is_in_recurrent_layer(weight) or _behaves_as(weight.parent, layers.TimeDistributed)
    return weight.parent if is_looped else weight.layer


def output_bias(weight: ModelWeight) -> keras.Variable | None:
    """Return the bias of a linear layer, if it has one value for each output, in their order."""
    layer = weight.layer
    if isinstance(layer, EinsumDense):
        _, kernel, outputs = _subscripts(layer.equation)
        axes = [axis for axis in outputs if axis in (layer.bias_axes or "")]
        in_order = axes == [axis for axis in kernel if axis in outputs]
        return layer.bias if in_order and "s" not in str(weight.info.layout) else None
    if layer.bias is not None and len(layer.bias.shape) > 1:  # A GRU has two biases in one weight.
        return None
    return layer.bias


def _is_in_recurrent_layer(weight: ModelWeight) -> bool:
    return any(_behaves_as(weight.layer, kind) for kind in _CELLS) and any(
        _behaves_as(weight.parent, kind) for kind in _RECURRENT
    )


def _behaves_as(layer: keras.Layer | None, kind: type) -> bool:
    """Return whether `layer` is a `kind` whose computation has not been overridden."""
    return isinstance(layer, kind) and all(
        getattr(type(layer), method, None) is getattr(kind, method, None)
        and method not in vars(layer)
        for method in ("call", "convolution_op")
    )


def _subscripts(equation: str) -> list[str]:
    return equation.replace(" ", "").replace("->", ",").split(",")
