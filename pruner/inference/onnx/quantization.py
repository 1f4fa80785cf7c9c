"""Quantizes a float32 ONNX graph to int8, with ONNX Runtime's optimizer and quantizer.

Convolutions are quantized statically, with the ranges of their activations taken from samples,
because only that form of them is faster than float32. Matrix products and embeddings are quantized
dynamically, so the runtime finds the range of each input as it runs.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir
import onnxruntime
from onnx_ir.passes.common import NameFixPass, RemoveUnusedOpsetsPass
from onnxruntime.quantization import (
    CalibrationDataReader,
    QuantType,
    quantize_dynamic,
    quantize_static,
)

from pruner.inference.onnx.graph import convolution_nodes
from pruner.inference.onnx.library import calling_onnx, quiet_options
from pruner.inference.runtimes import samples_needed
from pruner.inference.sources.protocol import Arrays

CONVOLUTIONS_IN_INT8 = "int8 for a model with convolutions"

# On x86 processors without VNNI, a product with full 8-bit weights can overflow. Seven bits cannot,
# and a scale for each output channel makes up for the lost bit.
_WEIGHT_OPTIONS: dict[str, Any] = {
    "weight_type": QuantType.QInt8,
    "per_channel": True,
    "reduce_range": True,
}


class _Reader(CalibrationDataReader):
    def __init__(self, examples: Iterator[Arrays]) -> None:
        self._examples = examples

    def get_next(self) -> Arrays | None:
        return next(self._examples, None)


def quantize(
    graph: Path, output: Path, scratch: Path, calibration: Iterator[Arrays] | None
) -> None:
    """Write `graph` to `output` in int8. `calibration` is read only if it has convolutions."""
    with calling_onnx("the model cannot be quantized"):
        current = scratch / "optimized.onnx"
        model = _optimize(graph, current)
        if nodes := convolution_nodes(model):
            if calibration is None:
                raise samples_needed(CONVOLUTIONS_IN_INT8)
            quantize_static(
                current,
                current := scratch / "static.onnx",
                _Reader(calibration),
                op_types_to_quantize=sorted({node.op_type for node in nodes}),
                nodes_to_quantize=[node.name for node in nodes],
                activation_type=QuantType.QUInt8,
                **_WEIGHT_OPTIONS,
            )
        quantize_dynamic(
            current,
            output,
            op_types_to_quantize=["MatMul", "Gather", "LSTM"],
            extra_options={"EnableSubgraph": True},  # The steps of a recurrent layer lie in a loop.
            **_WEIGHT_OPTIONS,
        )
        _remove_inferred_shapes(output)


def _remove_inferred_shapes(path: Path) -> None:
    """Delete the shapes of inner tensors, which the quantizer inferred and the runtime can infer.

    The quantizer names each unknown axis. With those names, ONNX Runtime fuses a residual sum and
    its norm into `SkipLayerNormalization`, which on a CPU is slower than the two ops apart.
    """
    model = onnx.load(path)
    model.graph.ClearField("value_info")
    onnx.save(model, path)


def _optimize(graph: Path, output: Path) -> ir.Model:
    """Fold constants and batch norms into weights, with the rewrites that hold on any processor.

    This also turns `Constant` nodes into initializers, which are all that the quantizer sees. The
    fusions of whole blocks are left to the runtime, which makes them whenever it loads the file.
    """
    options = quiet_options()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath = str(output)
    options.add_session_config_entry("session.disable_prepacking", "1")
    # With the weights in a file of their own, the later steps need not copy them.
    options.add_session_config_entry(
        "session.optimized_model_external_initializers_file_name", "weights.data"
    )
    onnxruntime.InferenceSession(
        graph,
        options,
        providers=["CPUExecutionProvider"],
        disabled_optimizers=["MatMulAddFusion"],  # Its reshapes hinder the fusions of int8 ops.
    )
    model = ir.load(output)
    _copy_what_loops_capture(model)
    RemoveUnusedOpsetsPass()(model)
    NameFixPass()(model)  # The quantizer chooses nodes by name.
    ir.save(model, output)
    return model


def _copy_what_loops_capture(model: ir.Model) -> None:
    """Let the body of a loop or a branch read only copies of the outer graph's floats.

    ONNX Runtime moves a dequantization past transposes and reshapes as it loads a file, and aborts
    the process if it then reaches such a body. It moves none past a `Sum`, here of a single term.
    """
    for node in list(model.graph.all_nodes()):
        for value in node.outputs:
            captures = [use for use in value.uses() if use.node.graph is not node.graph]
            if captures and value.dtype == ir.DataType.FLOAT:
                node.append(copy := ir.node("Sum", [value]))
                for reader, position in captures:
                    reader.replace_input_with(position, copy.outputs[0])
