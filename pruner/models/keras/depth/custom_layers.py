"""Recognises a custom layer that adds a branch to its input, from the ops that its `call` runs."""

from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from pruner.models.graph.replay import downstream
from pruner.models.graph.sequential_pass import SUMS
from pruner.models.keras.functional import Node


def has_identity_skip(node: Node, kernels: Sequence[keras.Variable]) -> bool:
    """Return whether a call keeps the shape of its first input `x`, and computes `x + branch(x)`.

    The branch is a term that depends on both `x` and one of the layer's `kernels`. The skip is a
    term that depends on `x` and on no kernel.
    """
    if not kernels or tuple(node.input_tensors[0].shape) != tuple(node.outputs[0].shape):
        return False
    given: list[tf.Tensor] = []

    def call(*tensors: tf.Tensor) -> None:
        given.extend(tensors)
        values = dict(zip(map(id, node.input_tensors), tensors, strict=True))
        args, kwargs = node.arguments.fill_in(values)
        node.operation(*args, **kwargs)

    specs = [tf.TensorSpec(x.shape, x.dtype) for x in node.input_tensors]
    graph = tf.compat.v1.wrap_function(call, specs).graph
    x, ops = given[0], graph.get_operations()
    after_input = {x.op} | downstream([x], {op for op in ops if op.type == "Shape"})
    after_kernel = downstream(graph.capture(kernel.value.handle) for kernel in kernels)

    def is_residual_sum(op: Any) -> bool:
        terms = [
            t for t in op.inputs if t.op in after_input and t.shape.is_compatible_with(x.shape)
        ]
        return {term.op in after_kernel for term in terms} == {True, False}

    return any(is_residual_sum(op) for op in ops if op.type in SUMS)
