"""Finds the positions of padding in a graph, and removes them from a tensor.

A mask is a boolean tensor, usually of `[batch, tokens]`, that is False where there is padding.
"""

import math
from dataclasses import replace

import numpy as np
import tensorflow as tf

from pruner.models.graph.graph import Graph
from pruner.models.graph.products import MATMULS
from pruner.models.graph.views import SHAPE_OPS, source_of
from pruner.models.linear import LinearForm, Projection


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

    A SavedModel has no Keras masks, and Keras itself discards them in many layers. Here a mask
    passes from the tokens to all that is computed from them, unless another sequence attends to
    them. So it says where the padding came from, but not whether the model ignores it.
    """
    ops = graph.function.graph.get_operations()
    known = {x.name: op.outputs[0] for op in ops if (x := _masked_tensor(op)) is not None}
    known |= graph.known_masks
    masks: dict[str, tf.Tensor | None] = dict.fromkeys(x.name for x in graph.inputs) | known
    for op in ops:
        given = [masks[x.name] for x in op.inputs if x.name in masks]
        # A mask itself passes none on, or queries would take that of the keys that they attend to.
        if not given or op.type in (*SHAPE_OPS, "NotEqual"):
            continue
        if op.type not in (*MATMULS, "Einsum"):
            given = [mask for mask in given if mask is not None]
        mask = given[0] if len(set(map(id, given))) == 1 else None
        masks |= {y.name: known.get(y.name, mask) for y in op.outputs}
    return masks


def output_mask_graph(graph: Graph) -> Graph:
    """Return the graph whose only output is the mask of the main one, or that has no output."""
    mask = find_masks(graph).get(graph.outputs[0].name)
    return replace(graph, outputs=[] if mask is None else [mask])


def _masked_tensor(op: tf.Operation) -> tf.Tensor | None:
    """Return the tensor of which `op` gives the mask, as for `mask_zero=True` or `Masking`."""
    if op.type not in ("NotEqual", "Squeeze") or op.outputs[0].shape.rank != 2:
        return None
    if op.type == "NotEqual":
        is_mask = np.array_equal(tf.get_static_value(source_of(op.inputs[1])), 0)
    elif is_mask := op.inputs[0].op.type == "Any":
        op = op.inputs[0].op.inputs[0].op
    x = source_of(op.inputs[0]) if is_mask and op.type == "NotEqual" else None
    return x if x is not None and (x.op.type == "Placeholder" or x.dtype.is_integer) else None
