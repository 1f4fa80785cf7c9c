"""Measures the variance that reaches a graph's first normalization layers.

A graph has no layers, so they are found by their ops: a fused batch norm, or a product or quotient
of the data with the square root of a stored vector.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import tensorflow as tf

from pruner.data.runnable import ChannelVariances, Inputs
from pruner.models.graph.graph import Graph, GraphRunner, Overrides

_KEEPS_SCALE = ("Identity", "Cast", "Reshape", "ExpandDims", "Squeeze", "BroadcastTo")
_ROOTS = ("Rsqrt", "Sqrt")
_LOOKUPS = ("Gather", "ResourceGather", "OneHot", "LookupTable")
_FIELDS = len(ChannelVariances._fields)


class NormalizationProbe:
    """Runs a model only as far as the first normalization on each path from its inputs."""

    def __init__(self, trace: Callable[[Any], Graph]) -> None:
        self._runner = GraphRunner(lambda specs: _measuring_graph(trace(specs)))

    def __call__(self, inputs: Inputs, overrides: Overrides) -> list[ChannelVariances]:
        flat = self._runner(inputs, overrides)
        layers = (flat[start : start + _FIELDS] for start in range(0, len(flat), _FIELDS))
        return [ChannelVariances(a, b, int(count), bool(moving)) for a, b, count, moving in layers]


def _measuring_graph(graph: Graph) -> Graph:
    """Return the graph whose outputs are the fields of each layer's `ChannelVariances`."""
    from_data = {x.name for x in graph.inputs}
    # Past a normalization or an embedding, a variance says nothing about the inputs' scale.
    not_raw: set[str] = set()
    outputs = []
    for op in graph.function.graph.get_operations():
        sources, results = {x.name for x in op.inputs}, {y.name for y in op.outputs}
        if op.type.startswith("Shape") or not sources & from_data:
            continue
        from_data |= results
        if sources & not_raw or op.type.startswith(_LOOKUPS):
            not_raw |= results
        elif layer := _normalization(op, from_data):
            not_raw |= results
            with graph.function.graph.as_default():
                outputs += _measurements(*layer)
    return replace(graph, outputs=outputs)


def _normalization(op: tf.Operation, from_data: set[str]) -> tuple[Any, Any, bool] | None:
    """Return the data that `op` normalizes, the variance, and whether that is a moving average."""
    if op.type.startswith("FusedBatchNorm") and not op.get_attr("is_training"):
        data, variance = op.inputs[0], op.inputs[4]
        if op.get_attr("data_format").startswith(b"NC"):
            with op.graph.as_default():
                variance = tf.reshape(variance, [-1] + [1] * (data.shape.rank - 2))
        return data, variance, True
    if op.type not in ("Mul", "RealDiv"):
        return None
    data, factor = sorted(op.inputs, key=lambda x: x.name not in from_data)
    root = None if factor.name in from_data else _root_in(factor)
    # A batch norm multiplies by the reciprocal root. Keras's Normalization divides by the root.
    if root is None or (root.type == "Rsqrt") != (op.type == "Mul"):
        return None
    variance = root.inputs[0]
    if not (variance.shape.rank and data.shape.rank and _is_stored(variance)):
        return None
    with op.graph.as_default():
        return data, tf.reshape(variance, tf.shape(factor)), root.type == "Rsqrt"


def _root_in(factor: tf.Tensor) -> tf.Operation | None:
    """Return the square root in `factor`, which may since have been scaled or given a floor."""
    op = factor.op
    if op.type in _ROOTS:
        return op if op.outputs[0].shape.num_elements() == factor.shape.num_elements() else None
    if op.type not in (*_KEEPS_SCALE, "Mul", "Maximum"):
        return None
    return next(filter(None, map(_root_in, op.inputs)), None)


def _is_stored(tensor: tf.Tensor) -> bool:
    """Return whether a tensor is read from a variable or a constant, but for an added epsilon."""
    op = tensor.op
    if op.type in (*_KEEPS_SCALE, "Add", "AddV2"):
        return _is_stored(op.inputs[0])
    return op.type in ("ReadVariableOp", "Const", "Placeholder")


def _measurements(data: tf.Tensor, variance: tf.Tensor, is_moving: bool) -> list[tf.Tensor]:
    data, variance = tf.cast(data, tf.float32), tf.cast(variance, tf.float32)
    shape = tf.pad(tf.shape(variance), [[tf.rank(data) - tf.rank(variance), 0]], constant_values=1)
    found = tf.math.reduce_variance(data, tf.where(tf.equal(shape, 1))[:, 0])
    count = tf.size(data) // tf.size(variance)
    return [tf.reshape(found, [-1]), tf.reshape(variance, [-1]), count, tf.constant(is_moving)]
