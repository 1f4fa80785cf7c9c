"""Rules that say which channels Dense, Embedding and convolution layers read and produce."""

import re

import numpy as np

from pruner.models.keras.channels.dependencies import Axis
from pruner.models.keras.channels.elementwise import activated
from pruner.models.keras.channels.rules import (
    Axes,
    LayerCall,
    NotUnderstoodError,
    in_1d_to_3d,
    rule,
)


@rule("Dense")
def dense(call: LayerCall) -> Axes:
    *others, features = call.input
    call.reads("kernel", 0, features)
    units = call.produces("kernel", 1)
    call.carries("bias", 0, units)
    call.counts_in_config(units=units)
    return activated(call, (*others, units))


@rule("Embedding")
def embedding(call: LayerCall) -> Axes:
    features = call.produces("embeddings", 1)
    call.counts_in_config(output_dim=features)
    return (*call.input, features)


@rule("EinsumDense")
def einsum_dense(call: LayerCall) -> Axes:
    source, kernel, target = re.split(",|->", call.layer.equation)
    named = target.replace("...", "")
    elided = "0123456789"[: len(call.input) - len(source.replace("...", ""))]
    source, target = source.replace("...", elided), target.replace("...", elided)
    if any(len(set(letters)) < len(letters) for letters in (source, kernel, target)):
        raise NotUnderstoodError("repeats a letter within one term of its equation")

    axes = dict(zip(source, call.input, strict=True))
    call.keep_whole((axes[a] for a in source if a not in kernel + target), "sums over it")
    for axis, letter in enumerate(kernel):
        if letter not in source:
            axes[letter] = call.produces("kernel", axis)
        elif letter in target:
            call.carries("kernel", axis, axes[letter])
        else:
            call.reads("kernel", axis, axes[letter])

    output = tuple(axes[letter] for letter in target)
    call.broadcasts("bias", output)
    stated = call.layer.partial_output_shape
    sizes = zip(named[-len(stated) :], stated, strict=True)
    call.counts_in_config(output_shape=tuple(size and axes[letter] for letter, size in sizes))
    return activated(call, output)


@rule(in_1d_to_3d("Conv{}"))
def convolution(call: LayerCall) -> Axes:
    channels, groups = call.input[call.channel_axis], call.layer.groups
    if groups == len(channels) > 1:  # This is a depthwise convolution, so whole groups can go.
        filters = np.repeat(channels, call.layer.filters // groups)
        call.carries("kernel", -1, filters)
        call.counts_in_config(groups=channels)
    else:
        # Groups must stay equal in size, so a unit has the same place in each of them.
        call.reads("kernel", -2, call.join(*np.split(channels, groups)))
        filters = call.produces("kernel", -1)
        call.join(*np.split(filters, groups))
    call.counts_in_config(filters=filters)
    return _feature_map(call, filters)


@rule(in_1d_to_3d("Conv{}Transpose"))
def transposed_convolution(call: LayerCall) -> Axes:
    call.reads("kernel", -1, call.input[call.channel_axis])
    filters = call.produces("kernel", -2)
    call.counts_in_config(filters=filters)
    return _feature_map(call, filters)


@rule("DepthwiseConv1D DepthwiseConv2D")
def depthwise_convolution(call: LayerCall) -> Axes:
    return _feature_map(call, _depthwise(call, "kernel"))


@rule("SeparableConv1D SeparableConv2D")
def separable_convolution(call: LayerCall) -> Axes:
    call.reads("pointwise_kernel", -2, _depthwise(call, "depthwise_kernel"))
    filters = call.produces("pointwise_kernel", -1)
    call.counts_in_config(filters=filters)
    return _feature_map(call, filters)


def _depthwise(call: LayerCall, kernel: str) -> Axis:
    channels = call.input[call.channel_axis]
    call.carries(kernel, -2, channels)
    return np.repeat(channels, call.layer.depth_multiplier)


def _feature_map(call: LayerCall, filters: Axis) -> Axes:
    call.carries("bias", 0, filters)
    return activated(call, call.output_with_channels(call.channel_axis, filters))
