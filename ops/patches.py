"""Volume patches with dilation, and their adjoint."""

from typing import Any, Literal

import tensorflow as tf

from pruner.ops import _patch_kernels as kernels
from pruner.ops._arguments import as_tensor, check_indexable, check_numbers, read_sizes
from pruner.ops._gradients import widened
from pruner.ops._guards import Guards, require, require_indexable, withheld
from pruner.ops.shapes import Size, known, sizes_of
from pruner.ops.windows import (
    Sizes,
    Windows,
    patch_voxels,
    patches_shape,
    patches_sizes,
    read_windows,
)


def extract_volume_patches(
    x: Any, ksizes: Sizes, strides: Sizes, padding: str, rates: Sizes = 1
) -> tf.Tensor:
    """Slide a window over `x` and put what it covers on the last axis.

    `x` is `[batch, planes, rows, columns, channels]`, and a patch is ordered by plane, row, column
    and channel. `ksizes`, `strides` and `rates` (the dilation) are each one size, three, or five
    with 1 at both ends. `padding` is "VALID", or "SAME" for zeros around the volume.

    >>> extract_volume_patches(tf.ones([1, 8, 8, 8, 2]), 3, 1, "VALID", rates=2).shape.as_list()
    [1, 4, 4, 4, 54]
    """
    op = "extract_volume_patches"
    x = as_tensor(op, "x", x)
    windows = read_windows(op, ksizes, strides, padding, rates)
    shape = patches_shape(op, x.shape, windows)
    volume = sizes_of(x)
    sizes = patches_sizes(volume, windows)
    guards = _require_fit(op, volume, windows)
    guards += require_indexable(op, [*sizes[:4], volume[4]], [patch_voxels(windows)])
    with tf.control_dependencies(guards):
        if 0 in x.shape:
            patches = tf.reshape(x, sizes)
        elif all(window.edge_to_edge for window in windows):
            patches = kernels.split_into_patches(x, windows)
        else:
            patches = kernels.gather_patches(x, windows)
    patches.set_shape(shape)
    return patches


def fold_volume_patches(
    patches: Any,
    output_shape: Any,
    ksizes: Sizes,
    strides: Sizes,
    padding: str,
    rates: Sizes = 1,
    reduce: Literal["sum", "mean"] = "sum",
) -> tf.Tensor:
    """Put patches back in a volume of `output_shape`, whose batch and channels may be None.

    With `reduce="sum"` this is the adjoint of `extract_volume_patches`. With "mean" it is the
    inverse wherever a patch covers, and 0 elsewhere; integer means are truncated.

    >>> x = tf.reshape(tf.range(3.0), [1, 1, 1, 3, 1])
    >>> patches = extract_volume_patches(x, [1, 1, 2], 1, "VALID")
    >>> fold_volume_patches(patches, x.shape, [1, 1, 2], 1, "VALID").numpy().ravel().tolist()
    [0.0, 2.0, 2.0]
    """
    op = "fold_volume_patches"
    patches = as_tensor(op, "patches", patches)
    check_numbers(op, "patches", patches)
    if reduce not in ("sum", "mean"):
        raise ValueError(f"{op}: reduce must be 'sum' or 'mean', got {reduce!r}")
    windows = read_windows(op, ksizes, strides, padding, rates)
    volume, guards = _read_output_shape(op, output_shape, patches, windows)
    with tf.control_dependencies(guards):
        if 0 in known(volume):
            x = tf.reshape(patches, volume)
        elif all(window.edge_to_edge for window in windows):
            x = kernels.join_patches(patches, volume, windows)
        elif reduce == "sum":
            x = kernels.add_up_patches(widened(patches), volume, windows)
        else:
            x = _average(patches, volume, windows)
    x = tf.cast(x, patches.dtype)
    x.set_shape(known(volume))
    return x


def _average(patches: tf.Tensor, volume: list[Size], windows: Windows) -> tf.Tensor:
    integer = patches.dtype.is_integer
    wide = tf.cast(patches, tf.int64) if integer and patches.dtype.size < 8 else widened(patches)
    total = kernels.add_up_patches(wide, volume, windows)
    divide = tf.truncatediv if integer else tf.truediv
    return divide(total, kernels.coverage(volume[1:4], windows, wide.dtype))


def _read_output_shape(
    op: str, shape: Any, patches: tf.Tensor, windows: Windows
) -> tuple[list[Size], Guards]:
    if patches.shape.rank != 5:
        raise ValueError(f"{op}: patches must have 5 axes, got shape {list(patches.shape)}")
    given = sizes_of(patches)
    batch, channels = given[0], given[4] // patch_voxels(windows)
    if isinstance(shape, list | tuple | tf.TensorShape) and len(shape) == 5:
        first, *lengths, last = shape
        shape = [batch if first is None else first, *lengths, channels if last is None else last]
    volume = read_sizes(op, "output_shape", shape, 5, "each of a volume's 5 axes")
    got = f"output_shape {known(volume)}"
    check_indexable(op, got, known(volume))
    guards = require(op, "output_shape must not be negative", [n >= 0 for n in volume], got, volume)
    expected = patches_shape(op, known(volume), windows)
    guards += _require_fit(op, volume, windows) + require_indexable(op, [], volume)
    guards += require(
        op,
        "patches must have the shape that extracting from output_shape gives",
        [a == b for a, b in zip(given, patches_sizes(volume, windows), strict=True)],
        f"{list(patches.shape)} where {got} gives {expected}",
        given,
    )
    for axis, size in ((0, batch), (4, channels)):
        if isinstance(size, int):  # The patches may know what the shape leaves to run time.
            volume[axis] = size
    return withheld(volume, guards), guards


def _require_fit(op: str, volume: list[Size], windows: Windows) -> Guards:
    """The run-time half of a check that `patches_shape` makes on known sizes."""
    fits = [
        (length == 0) | (length >= window.span)
        for window, length in zip(windows, volume[1:4], strict=True)
        if not window.padded and window.span > 1
    ]
    return require(op, "ksizes must fit in the volume", fits, f"shape {known(volume)}", volume)
