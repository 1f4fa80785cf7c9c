"""Finds the positions of padding in a graph, and removes them from a tensor.

A mask is a boolean tensor, usually of `[batch, tokens]`, that is False where there is padding.
"""

import math

import numpy as np
import tensorflow as tf

from pruner.models.graph.graph import Graph
from pruner.models.graph.inlining import uncompiled
from pruner.models.graph.products import MATMULS
from pruner.models.graph.views import SHAPE_OPS, source_of
from pruner.models.linear import LinearForm, Projection

_MOVES_POSITIONS = ("Conv", "Depthwise", "MaxPool", "AvgPool", "Reverse", "Roll", "TensorList")


def without_padding(x: tf.Tensor, mask: tf.Tensor | None) -> tf.Tensor:
    """Turn `[batch, tokens, ...]` into `[1, real tokens, ...]`, for a `mask` of `[batch, tokens]`.

    The mask may cover any number of leading axes, and a matrix may have them merged into its rows.
    A mask of another shape is not this tensor's, and then all positions count as real.
    """
    if mask is None:
        return x
    if x.shape.rank == 2:
        mask = tf.reshape(mask, [-1])
    rank = mask.shape.rank
    leading, others = tf.shape(x)[:rank], tf.shape(x)[rank:]
    count = tf.reduce_prod(leading)
    is_real = tf.cond(
        tf.reduce_all(leading == tf.shape(mask)),
        lambda: tf.reshape(tf.cast(mask, tf.bool), [-1]),
        lambda: tf.ones([count], tf.bool),
    )
    rows = tf.gather(tf.reshape(x, tf.concat([[count], others], 0)), tf.where(is_real)[:, 0])
    return rows[(tf.newaxis,) * (rank - 1)]


def mask_of_rows(mask: tf.Tensor | None, x: tf.Tensor, form: LinearForm | None) -> tf.Tensor | None:
    """Return `mask` if the linear op on `x` treats each position alike, and apart from the rest."""
    if mask is None:
        return None
    if not isinstance(form, Projection):
        return mask if mask.shape.rank == 1 else None  # A convolution reads the padding too.
    before, after = form.to_rows.split("->")
    inner = math.prod(size or 1 for size in x.shape[mask.shape.rank :])
    has_whole_rows = x.shape.rank == 2 or inner % form.features == 0
    return mask if form.groups == 1 and before == after and has_whole_rows else None


def find_masks(graph: Graph) -> dict[str, tf.Tensor | None]:
    """Return the mask of each tensor that depends on the inputs, by name, or None if it has none.

    This is for a graph that has no Keras layers to ask. A mask passes from an input to all that is
    computed from it, until an op moves the positions or attends to another sequence.
    """
    ops = graph.function.graph.get_operations()
    masks: dict[str, tf.Tensor | None] = dict.fromkeys(x.name for x in graph.inputs)
    masks |= {x.name: op.outputs[0] for op in ops if (x := _masked_input(op)) is not None}
    for op in ops:
        given = [masks[x.name] for x in op.inputs if x.name in masks]
        if not given or op.type in SHAPE_OPS:
            continue
        if op.type not in (*MATMULS, "Einsum"):
            given = [mask for mask in given if mask is not None]
        mask = given[0] if len(set(map(id, given))) == 1 and not _moves_positions(op) else None
        masks |= {y.name: mask for y in op.outputs}
    return masks


def _masked_input(op: tf.Operation) -> tf.Tensor | None:
    """Return the input of which `op` gives the mask, as for `mask_zero=True` or `Masking`."""
    if op.type not in ("NotEqual", "Squeeze") or op.outputs[0].shape.rank != 2:
        return None
    if op.type == "NotEqual":
        is_mask = np.array_equal(tf.get_static_value(source_of(op.inputs[1])), 0)
    elif is_mask := op.inputs[0].op.type == "Any":
        op = op.inputs[0].op.inputs[0].op
    x = source_of(op.inputs[0]) if is_mask and op.type == "NotEqual" else None
    return x if x is not None and x.op.type == "Placeholder" else None


def _moves_positions(op: tf.Operation) -> bool:
    if op.type == "Transpose":
        return not np.array_equal(np.ravel(tf.get_static_value(op.inputs[1]))[:2], [0, 1])
    return bool(uncompiled(op).type.startswith(_MOVES_POSITIONS))
