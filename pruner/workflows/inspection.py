"""Reports on a checkpoint as it is, without TensorFlow unless its format needs it."""

from collections.abc import Iterator

import numpy as np

from pruner.formats.protocol import Checkpoint
from pruner.reporting.picture import mask_picture
from pruner.reporting.report import TensorReport
from pruner.weights.layout import axes_in_order, default_layout, view_shape
from pruner.weights.tensors import FLOAT_TYPES, TensorInfo


def inspect_tensors(checkpoint: Checkpoint) -> Iterator[TensorReport]:
    """Yield a row per tensor, in which `removed` counts the zeros of each matrix of weights."""
    for info in checkpoint.tensors:
        layout = info.layout or default_layout(len(info.shape))
        if info.role not in ("kernel", "embedding", "depthwise") or not (layout and info.size):
            yield TensorReport.of(info, skipped="not a kernel")
        else:
            yield _count_zeros(checkpoint, info, layout)


def _count_zeros(checkpoint: Checkpoint, info: TensorInfo, layout: str) -> TensorReport:
    values = checkpoint.read(info.name)
    if info.dtype in FLOAT_TYPES:  # Without the sign bit: NumPy compares half precision slowly.
        values = values.view(f"{values.dtype.byteorder.replace('|', '=')}u{values.itemsize}") << 1
    kept = values != 0
    removed = info.size - int(np.count_nonzero(kept))
    if info.role != "kernel" and removed < info.size / 100:
        # A dense embedding may have a padding row of zeros, and was still never pruned.
        return TensorReport.of(info, skipped="not a kernel")
    view = kept.transpose(axes_in_order(layout)).reshape(view_shape(info.shape, layout))
    return TensorReport.of(info, removed=removed, picture=mask_picture(view))
