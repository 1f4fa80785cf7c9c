"""Copies ops into the graph that is being traced."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import tensorflow as tf

from pruner.models.graph._internals import copy_function

CALLS = ("PartitionedCall", "StatefulPartitionedCall")
_OF_THE_OLD_GRAPH = ("_class", "_output_shapes")


def copy_op(op: tf.Operation, inputs: Sequence[tf.Tensor]) -> tf.Operation:
    """Create the same op on other `inputs`, and keep the static shapes of its outputs."""
    graph = tf.compat.v1.get_default_graph()
    attrs = {name: attr for name, attr in op.node_def.attr.items() if name not in _OF_THE_OLD_GRAPH}
    for name in functions_in(attrs.values()):
        copy_function(name, op.graph, graph)
    copy = graph.create_op(op.type, list(inputs), name=op.name, attrs=attrs)
    for original, copied in zip(op.outputs, copy.outputs, strict=True):
        copied.set_shape(original.shape)
    return copy


def copy_between(
    known: Mapping[str, tf.Tensor], stop: Sequence[tf.Tensor], captured: Mapping[str, tf.Tensor]
) -> list[tf.Tensor]:
    """Copy the ops that compute `stop`, and return the copies of `stop`.

    Copying ends at the tensors whose names are in `known`, which holds their replacements, or in
    `captured`. Unlike `WrappedFunction.prune`, this takes time only for the ops that it copies.
    """
    graph = tf.compat.v1.get_default_graph()
    copies: dict[tf.Operation, tf.Operation] = {}

    def missing(tensors: Iterable[tf.Tensor]) -> list[tf.Operation]:
        return [x.op for x in tensors if x.name not in known and x.name not in captured]

    def copy_of(x: tf.Tensor) -> tf.Tensor:
        if x.name in captured:
            return graph.capture(captured[x.name])
        return known[x.name] if x.name in known else copies[x.op].outputs[x.value_index]

    waiting = missing(stop)
    while waiting:
        op = waiting.pop()
        if op in copies:
            continue
        if uncopied := [
            needed for needed in (*missing(op.inputs), *op.control_inputs) if needed not in copies
        ]:
            waiting += [op, *uncopied]
            continue
        checks = [copies[check] for check in op.control_inputs]
        with graph.device(op.device), graph.control_dependencies(checks):
            copies[op] = copy_op(op, [copy_of(x) for x in op.inputs])
    return [copy_of(x) for x in stop]


def functions_in(attrs: Iterable[Any]) -> Iterator[str]:
    """Yield the names of the functions that an op's attributes refer to."""
    for attr in attrs:
        for function in [attr.func] if attr.HasField("func") else attr.list.func:
            yield function.name
            yield from functions_in(function.attr.values())
