"""Copies a function's ops, and those of all that it calls, into the graph that is being traced."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from pruner.errors import PrunerError
from pruner.models.graph._internals import called_graph
from pruner.models.graph.copying import CALLS, copy_op
from pruner.models.graph.graph import ASSIGN_OP

CONVOLUTIONS = ("Conv2D", "Conv3D")


def inline(graph: Any, arguments: Sequence[tf.Tensor], compiled: bool = False) -> list[tf.Tensor]:
    """Copy a function's `graph`, and return its outputs.

    `arguments` are its inputs and then its captures. `compiled` says that the function asked for
    XLA. Control dependencies are dropped, so assertions and updates of variables do not run.
    Assignments are still copied, so that `Graph.assignments` can read their values.
    """
    copies = {original.name: given for original, given in zip(graph.inputs, arguments, strict=True)}
    for op in graph.get_operations():
        if op.type != ASSIGN_OP and (not op.outputs or op.outputs[0].name in copies):
            continue
        outputs = _copied(op, [copies[tensor.name] for tensor in op.inputs], compiled)
        for original, copy in zip(op.outputs, outputs, strict=True):
            copy.set_shape(original.shape)
            copies[original.name] = copy
    return [copies[tensor.name] for tensor in graph.outputs]


def uncompiled(op: tf.Operation) -> tf.Operation:
    """Return the convolution that `inline` wrapped in an XLA call, or any other op as it is."""
    inner = called_graph(op).get_operations() if op.type in CALLS else []
    return next((inner_op for inner_op in inner if inner_op.type in CONVOLUTIONS), op)


def _copied(op: tf.Operation, inputs: list[tf.Tensor], compiled: bool) -> Sequence[tf.Tensor]:
    if op.type in ("Identity", "IdentityN"):
        return inputs
    if op.type == "Switch":  # Its branches hang on control dependencies.
        raise PrunerError(
            "the model has TensorFlow 1 branches or loops, which cannot be run; export it again "
            "after tf.compat.v1.enable_control_flow_v2()"
        )
    if op.type in CALLS:
        attrs = op.node_def.attr
        must_compile = "_XlaMustCompile" in attrs and attrs["_XlaMustCompile"].b
        return inline(called_graph(op), inputs, compiled or must_compile)

    def copy(*given: tf.Tensor) -> list[tf.Tensor]:
        return list(copy_op(op, given).outputs)

    if compiled and op.type in CONVOLUTIONS:  # On a CPU, some kinds run only under XLA.
        return list(tf.function(copy, jit_compile=True, autograph=False)(*inputs))
    return copy(*inputs)
