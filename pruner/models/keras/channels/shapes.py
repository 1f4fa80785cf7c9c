"""Rules that say how channels pass through pooling, padding, reshapes, concatenation and slices.

A rule takes one call of a Keras layer or op, and returns the `Axes` of its output: for each axis,
an array that identifies the channel at each index. On the way, it records which channels must be
cut together (`join`), and which must never be cut (`keep_whole`). A *fixed* axis holds nothing that
can be cut, such as the pixels of an image.
"""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from pruner.models.keras.channels.dependencies import Axis, has_channels
from pruner.models.keras.channels.rules import (
    Axes,
    ConfigSize,
    LayerCall,
    NotUnderstoodError,
    in_1d_to_3d,
    positions,
    replaced,
    rule,
    without,
)


@rule(in_1d_to_3d("AveragePooling{}", "AdaptiveAveragePooling{}", "GlobalAveragePooling{}"))
@rule(in_1d_to_3d("MaxPooling{}", "AdaptiveMaxPooling{}", "GlobalMaxPooling{}"))
@rule(in_1d_to_3d("Cropping{}", "UpSampling{}", "ZeroPadding{}"))
@rule("RepeatVector", ops="AveragePool MaxPool")
def spatial(call: LayerCall) -> Axes:
    return call.output_with_channels(call.channel_axis, call.input[call.channel_axis])


@rule("CenterCrop Resizing", ops="Resize")
def image(call: LayerCall) -> Axes:
    axis = -1 if call.channel_axis == -1 else -3  # The batch axis is optional.
    return call.output_with_channels(axis, call.input[axis])


@rule("Concatenate", ops="Concatenate")
def concatenate(call: LayerCall) -> Axes:
    [along] = positions(call.layer.axis, len(call.output_shape))
    return tuple(
        np.concatenate(axes) if position == along else call.join(*axes)
        for position, axes in enumerate(zip(*call.inputs, strict=True))
    )


@rule(ops="Stack")
def stack(call: LayerCall) -> Axes:
    joined = [call.join(*axes) for axes in zip(*call.inputs, strict=True)]
    return _with_new_axes(call, joined, call.layer.axis)


@rule(ops="Split")
def split(call: LayerCall) -> list[Axes]:
    axis, sections = call.layer.axis, call.layer.indices_or_sections
    if isinstance(sections, int):
        # The parts must stay equal in size, so a unit has the same place in each of them.
        part = call.join(*np.split(call.input[axis], sections))
        return [replaced(call.input, axis, part)] * sections
    call.keep_whole([call.input[axis]], "splits it at fixed indices")
    parts = np.split(call.input[axis], sections)
    return [replaced(call.input, axis, call.fixed(len(part))) for part in parts]


@rule(ops="GetItem")
def get_item(call: LayerCall) -> Axes:
    key = call.arguments["key"]
    keys = list(key) if isinstance(key, tuple | list) else [key]
    if not all(k is None or k is ... or type(k) in (int, slice) for k in keys):
        raise NotUnderstoodError("indexes with an array")
    rest = len(call.input) - sum(k is not None and k is not ... for k in keys)
    at = keys.index(...) if ... in keys else len(keys)
    keys[at : at + 1] = [slice(None)] * rest

    source, output = iter(call.input), []
    for key in keys:
        if key == slice(None):
            output.append(next(source))
            continue
        if key is not None:
            call.keep_whole([next(source)], "slices it at fixed indices")
        if not isinstance(key, int):
            output.append(call.fixed(call.output_shape[len(output)]))
    return tuple(output)


@rule(ops="Pad")
def pad(call: LayerCall) -> Axes:
    widths = np.broadcast_to(call.layer.pad_width, (len(call.input), 2))
    return _resized(call, np.flatnonzero(widths.any(axis=1)).tolist(), "pads it")


@rule(ops="Repeat")
def repeat(call: LayerCall) -> Axes:
    if call.layer.axis is None:
        raise NotUnderstoodError("repeats values with no regard for axes")
    return _resized(call, positions(call.layer.axis, len(call.input)), "repeats along it")


def _resized(call: LayerCall, resized: Sequence[int], reason: str) -> Axes:
    """Return the input's channels, with the `resized` axes kept whole and fixed in the output."""
    call.keep_whole((call.input[axis] for axis in resized), reason)
    fixed = call.fixed_output()
    return tuple(fixed[i] if i in resized else axis for i, axis in enumerate(call.input))


@rule("Permute")
def permute(call: LayerCall) -> Axes:
    return tuple(call.input[axis] for axis in (0, *call.layer.dims))


@rule(ops="Transpose")
def transpose(call: LayerCall) -> Axes:
    order = call.layer.axes
    return call.input[::-1] if order is None else tuple(call.input[axis] for axis in order)


@rule(ops="Swapaxes")
def swap_axes(call: LayerCall) -> Axes:
    one, other = call.layer.axis1, call.layer.axis2
    return replaced(replaced(call.input, one, call.input[other]), other, call.input[one])


@rule(ops="ExpandDims")
def expand_dims(call: LayerCall) -> Axes:
    return _with_new_axes(call, call.input, call.layer.axis)


def _with_new_axes(call: LayerCall, axes: Sequence[Axis], at: int | Sequence[int]) -> Axes:
    new, old = positions(at, len(call.output_shape)), iter(axes)
    return tuple(fixed if i in new else next(old) for i, fixed in enumerate(call.fixed_output()))


@rule(ops="Squeeze")
def squeeze(call: LayerCall) -> Axes:
    if call.layer.axis is None:
        raise NotUnderstoodError("names no axis, and would drop one that is cut to a single unit")
    return without(call.input, call.layer.axis)


@rule("Flatten")
def flatten(call: LayerCall) -> Axes:
    axes = call.input
    if call.channel_axis == 1:  # Keras moves the channels to the end first.
        axes = (*without(axes, 1), axes[1])
    return _reshaped(call, axes)


@rule("Reshape")
def reshape_layer(call: LayerCall) -> Axes:
    output = _reshaped(call, call.input)
    call.counts_in_config(target_shape=_stated(call.layer.target_shape, output[1:]))
    return output


@rule(ops="Reshape")
def reshape_op(call: LayerCall) -> Axes:
    shape = call.layer.newshape
    if not (isinstance(shape, tuple | list) and all(isinstance(size, int) for size in shape)):
        raise NotUnderstoodError("has a shape that is not a list of numbers")
    output = _reshaped(call, call.input)
    call.counts_in_config(newshape=_stated(shape, output))
    return output


def _stated(shape: Sequence[int], axes: Axes) -> tuple[ConfigSize, ...]:
    """Return a reshape's target as a config value. A size of -1 stays as it is."""
    return tuple(size if size == -1 else axis for size, axis in zip(shape, axes, strict=True))


def _reshaped(call: LayerCall, axes: Axes) -> Axes:
    """Follow channels through a reshape.

    A reshape merges or splits runs of neighbouring axes. In each run, the channels of the last
    input axis that has any pass to the last output axis. All other channels stay whole.
    """
    output = list(call.fixed_output())
    passed = set()
    for old, new in _runs([len(axis) for axis in axes], [len(axis) for axis in output]):
        sources = [i for i in old if has_channels(axes[i])]
        if sources:
            passed.add(sources[-1])
            inner = math.prod(len(axes[i]) for i in old if i > sources[-1])
            outer = math.prod(len(axes[i]) for i in old if i < sources[-1])
            flat = np.tile(np.repeat(axes[sources[-1]], inner), outer)
            rows = flat.reshape(-1, len(output[new[-1]]))
            call.join(np.tile(rows[0], len(rows)), flat)
            output[new[-1]] = rows[0]
    lost = (axis for i, axis in enumerate(axes) if i not in passed and len(axis) > 1)
    call.keep_whole(lost, "merges it with other channels, or with an axis of unknown size")
    return tuple(output)


def _runs(old: Sequence[int], new: Sequence[int]) -> Iterator[tuple[list[int], list[int]]]:
    """Pair the shortest runs of axes that hold equally many values, from the end backwards.

    Axes of size 1 are left out, and an unknown size, given as 0, ends the search.
    """
    left = [[i for i, size in enumerate(shape) if size != 1] for shape in (old, new)]
    runs: list[list[int]] = [[], []]
    counts = [1, 1]
    while left[side := int(counts[1] < counts[0])]:
        runs[side].insert(0, left[side].pop())
        counts[side] *= (old, new)[side][runs[side][0]]
        if counts[side] == 0:
            return
        if counts[0] == counts[1]:
            yield runs[0], runs[1]
            runs, counts = [[], []], [1, 1]
