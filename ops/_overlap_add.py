"""The gradient of small windows at stride 1, as one compiled sum of shifted copies.

Such windows overlap most and copy the shortest runs, which makes a segment sum slow.
"""

import itertools

import tensorflow as tf

from pruner.ops.dispatch import SMALLEST_COMPILED, compilations
from pruner.ops.shapes import Size, known
from pruner.ops.windows import Windows, patch_voxels

_MOST_VOXELS = 32  # Each is a term of the sum, and adds to the time that compiling takes.


def overlap_add(patches: tf.Tensor, volume: list[Size], windows: Windows) -> tf.Tensor | None:
    """Add `patches` up into `volume`, or return None if this way does not suit them."""
    if (
        None in known(volume)
        or (patches.shape.num_elements() or 0) < SMALLEST_COMPILED
        or patch_voxels(windows) > _MOST_VOXELS
        or any(w.stride > 1 or w.span > n for w, n in zip(windows, volume[1:4], strict=True))
    ):
        return None

    def overlap_added(patches: tf.Tensor) -> tf.Tensor:
        margins = itertools.product(
            *([(at, w.span - 1 - at) for at in range(0, w.span, w.rate)] for w in windows)
        )
        voxels = tf.split(patches, patch_voxels(windows), axis=4)
        shifted = (tf.pad(x, [(0, 0), *m, (0, 0)]) for x, m in zip(voxels, margins, strict=True))
        total = tf.add_n(list(shifted))
        inside = (
            slice(-w.start(n), n - w.start(n)) for w, n in zip(windows, volume[1:4], strict=True)
        )
        return total[:, *inside]

    program = compilations.get((overlap_add, windows), overlap_added, (patches,))
    return None if program is None else program(patches)
