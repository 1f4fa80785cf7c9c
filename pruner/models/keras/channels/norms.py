"""Rules that say how channels pass through normalisations and reductions.

The axes that they pool over are never cut, because removing a channel would change all the others.
"""

from pruner.models.keras.channels.rules import Axes, LayerCall, positions, rule, without


@rule("BatchNormalization")
def batch_normalization(call: LayerCall) -> Axes:
    for weight in call.weights:
        call.carries(weight, 0, call.input[call.layer.axis])
    return call.input


@rule("GroupNormalization")
def group_normalization(call: LayerCall) -> Axes:
    """A unit is a whole group of the norm, since its channels share their statistics."""
    axis, groups = call.layer.axis, call.layer.groups
    channels = call.input[axis]
    call.keep_whole(call.input if groups == 1 else without(call.input, axis), "normalises over it")
    if groups > 1:
        call.counts_in_config(groups=call.join(*channels.reshape(groups, -1).T))
    for weight in call.weights:
        call.carries(weight, 0, channels)
    return call.input


@rule(
    "LayerNormalization RMSNormalization Softmax UnitNormalization",
    ops="LogSoftmax Normalize Softmax Sparsemax",
)
def normalization_over_axes(call: LayerCall) -> Axes:
    axes = [call.input[axis] for axis in positions(call.layer.axis, len(call.input))]
    call.keep_whole(axes, "normalises over it")
    for weight in call.weights:
        call.broadcasts(weight, axes)
    return call.input


@rule(ops="Amax Amin Logsumexp Max Mean Min Prod Std Sum Var")
def reduction(call: LayerCall) -> Axes:
    reduced = positions(call.layer.axis, len(call.input))
    call.keep_whole((call.input[axis] for axis in reduced), "reduces over it")
    if not call.layer.keepdims:
        return without(call.input, reduced)
    return tuple(call.fixed(1) if i in reduced else axis for i, axis in enumerate(call.input))
