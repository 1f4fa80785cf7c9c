"""Finds the positions of padding in a graph, and removes them from a tensor.

A mask is a boolean tensor, usually of `[batch, tokens]`, that is False where there is padding.
"""

import math
import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import tensorflow as tf

from pruner.data.runnable import Inputs, PaddingMasks
from pruner.models.graph.graph import Graph, GraphRunner
from pruner.models.graph.products import MATMULS
from pruner.models.graph.views import SHAPE_OPS, VIEWS, source_of
from pruner.models.linear import LinearForm, Projection

_MASK_NAME = re.compile(r"(.*?)(attention|input|padding)_mask")
_MAY_DROP_AN_AXIS = (*VIEWS, "Identity", "Sigmoid", "StridedSlice")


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
    """Return `mask` if the padding can be removed from `x`, the input of a linear op, or else None.

    That is so if the op multiplies each position by itself, with the same kernel, as a dense layer
    does. `form` describes the op, and how it turns its input into rows of features.
    """
    if mask is None:
        return None
    if not isinstance(form, Projection):
        return mask if mask.shape.rank == 1 else None  # A convolution reads the padding too.
    axes, row_axes = form.to_rows.split("->")
    inner = math.prod(size or 1 for size in x.shape[mask.shape.rank :])
    has_whole_rows = x.shape.rank == 2 or inner % form.features == 0
    return mask if form.groups == 1 and axes == row_axes and has_whole_rows else None


def find_masks(graph: Graph) -> dict[str, tf.Tensor | None]:
    """Return the mask of each tensor that depends on the inputs, by name, or None if it has none.

    A SavedModel has no Keras masks, and Keras itself discards them in many layers. Here a mask
    passes from the tokens to all that is computed from them, except a product of two tensors whose
    masks differ. So it says where the padding came from, but not whether the model ignores it.
    """
    ops = graph.function.graph.get_operations()
    known = {x.name: op.outputs[0] for op in ops if (x := _masked_tensor(op)) is not None}
    known |= _masks_among_inputs(graph) | dict(graph.known_masks)
    masks: dict[str, tf.Tensor | None] = dict.fromkeys(x.name for x in graph.inputs) | known
    for op in ops:
        given = [masks[x.name] for x in op.inputs if x.name in masks]
        # The op that computes a mask gets none, or the queries would take the mask of their keys.
        if not given or op.type in (*SHAPE_OPS, "NotEqual"):
            continue
        if op.type not in (*MATMULS, "Einsum"):
            given = [mask for mask in given if mask is not None]
        mask = given[0] if len(set(map(id, given))) == 1 else None
        masks |= {y.name: known.get(y.name, mask) for y in op.outputs}
    return masks


def with_token_axis(output: tf.Tensor) -> tf.Tensor | None:
    """Return an output as `[batch, tokens, ...]`, or None if it cannot have a value for each token.

    A matrix qualifies only if it was squeezed from `[batch, tokens, 1]`. Any other holds classes or
    features, even if they happen to be as many as the tokens.
    """
    if output.shape.rank != 2:
        return output if (output.shape.rank or 0) > 2 else None
    while output.shape.rank == 2 and output.op.type in _MAY_DROP_AN_AXIS:
        output = output.op.inputs[0]
    return output if output.shape.rank == 3 and output.shape[2] == 1 else None


def output_masks(
    trace: Callable[[Any], Graph], batch_size: int | None = None
) -> Callable[[Inputs], PaddingMasks]:
    """Return a function that runs a model only as far as the padding masks of its outputs."""
    run = GraphRunner(lambda specs: _mask_graph(trace(specs)), batch_size)
    return lambda inputs: [mask if mask.ndim > 1 else None for mask in run(inputs, {})]


def _mask_graph(graph: Graph) -> Graph:
    """Return the graph whose outputs are the masks of this one's, with a scalar for no mask."""
    masks = find_masks(graph)
    found = (None if y is None else masks.get(y.name) for y in map(with_token_axis, graph.outputs))
    with graph.function.graph.as_default():
        return replace(graph, outputs=[tf.constant(True) if m is None else m for m in found])


def _masks_among_inputs(graph: Graph) -> dict[str, tf.Tensor]:
    """Return the masks of token ids that come with a mask as another input.

    Their names begin alike, as `decoder_input_ids` and `decoder_attention_mask` do.
    """
    inputs = zip(graph.input_names, graph.inputs, strict=True) if graph.input_names else ()
    matrices, masks = {name: x for name, x in inputs if x.shape.rank == 2}, {}
    for match in filter(None, map(_MASK_NAME.fullmatch, sorted(matrices, key=len))):
        with graph.function.graph.as_default():
            given = tf.cast(matrices[match[0]], tf.float32)
            # Some models take an additive mask, or one that is 1 at the padding. Those are ignored.
            is_usual = tf.reduce_all(tf.equal(given, 0) | tf.equal(given, 1))
            if match[2] != "attention":  # Only transformers' mask may have padding on the left.
                is_usual &= tf.reduce_all(tf.equal(given[:, :1], 1))
            mask = tf.equal(given, 1) | ~is_usual
        for name, x in matrices.items():
            if x.dtype.is_integer and name.startswith(match[1]) and not _MASK_NAME.fullmatch(name):
                masks[x.name] = mask
    return masks


def _masked_tensor(op: tf.Operation) -> tf.Tensor | None:
    """If `op` computes a mask as `mask_zero=True` or `Masking` do, return what it masks."""
    if op.type not in ("NotEqual", "Squeeze") or op.outputs[0].shape.rank != 2:
        return None
    if op.type == "NotEqual":
        is_mask = np.array_equal(tf.get_static_value(source_of(op.inputs[1])), 0)
    elif is_mask := op.inputs[0].op.type == "Any":
        op = op.inputs[0].op.inputs[0].op
    x = source_of(op.inputs[0]) if is_mask and op.type == "NotEqual" else None
    return x if x is not None and (x.op.type == "Placeholder" or x.dtype.is_integer) else None
