"""Writes a Keras model or a SavedModel as a float32 ONNX graph, with tf2onnx."""

from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
import tensorflow as tf
import tf2onnx
from tf2onnx.handler import tf_op

from pruner.errors import PrunerError
from pruner.inference.onnx.graph import CANNOT_CONVERT, OPSET
from pruner.inference.onnx.library import calling_onnx
from pruner.inference.sources.tensorflow import TensorFlowSource


@tf_op("Erfc")
class _Erfc:
    """Keras computes the exact GELU with erfc, which ONNX lacks. It is 1 - erf."""

    @classmethod
    def version_9(cls, graph: Any, node: Any, **_: Any) -> None:
        dtype = tf2onnx.utils.map_onnx_to_numpy_type(graph.get_dtype(node.output[0]))
        one = graph.make_const(tf2onnx.utils.make_name("one"), np.ones((), dtype))
        erf = graph.make_node("Erf", [node.input[0]])
        node.type = "Sub"
        graph.replace_inputs(node, [one.output[0], erf.output[0]])


def write_graph(source: TensorFlowSource, path: Path) -> None:
    def forward(*inputs: tf.Tensor) -> list[tf.Tensor]:
        return list(source.call(*inputs).values())

    with calling_onnx(CANNOT_CONVERT):
        function = tf.function(forward)
        proto, _ = tf2onnx.convert.from_function(function, source.input_signature(), opset=OPSET)
        model = ir.from_proto(proto)
        _check_ops(model)
        for node in model.graph.all_nodes():
            # An einsum becomes a Gemm with no bias and a beta of 0, which the quantizer would skip.
            if node.op_type == "Gemm" and not any(node.inputs[2:]):
                node.attributes.pop("beta", None)
        originals = {new: old for old, new in source.graph_names().items()}
        for value in model.graph.inputs:
            _rename(value, originals[value.name])
        for value, name in zip(model.graph.outputs, source.output_names, strict=True):
            # One name stands for one tensor in ONNX, whether it is an input or an output.
            value.name = f"{name}_output" if name in originals.values() else name
        ir.save(model, path)


def _check_ops(model: ir.Model) -> None:
    """tf2onnx raises nothing for an op that it cannot convert, and leaves it in the graph."""
    nodes = model.graph.all_nodes()
    if unknown := {node.op_type for node in nodes if not onnx.defs.has(node.op_type, node.domain)}:
        raise PrunerError(f"{CANNOT_CONVERT}: it has no {', '.join(sorted(unknown))}")


def _rename(value: ir.Value, name: str) -> None:
    """Give an input its name in the model, and a readable name for an unknown batch size."""
    value.name = name
    if value.shape and value.shape.is_dynamic(0):
        value.shape = ir.Shape(["batch", *value.shape[1:]])
