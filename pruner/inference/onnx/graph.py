"""Reads from an ONNX graph which ops belong to its convolutions, and which weights are int8."""

from pathlib import Path

import onnx_ir as ir

from pruner.inference.sources.protocol import is_patch_embedding

OPSET = 18
CANNOT_CONVERT = "the model cannot be converted to ONNX"

_BETWEEN_CONVOLUTIONS = frozenset(
    {"Add", "AveragePool", "Clip", "Concat", "GlobalAveragePool", "MaxPool", "Pad", "Relu"}
)
_WEIGHTED_OPS = frozenset(
    {"Conv", "ConvTranspose", "Einsum", "Gather", "Gemm", "GRU", "LSTM", "MatMul", "RNN"}
)
_INT8_TYPES = (ir.DataType.INT8, ir.DataType.UINT8)


def convolution_nodes(model: ir.Model) -> list[ir.Node]:
    """Return the convolutions, and the ops after them that can stay in int8 for the next one.

    Such an op reads only constants and the results of other nodes in the list. So the residual
    sums of a ResNet are in it, and those of a transformer, which need more than 8 bits, are not.
    """
    chosen: dict[ir.Node | None, ir.Node] = {}
    for node in model.graph:
        computed = [value for value in node.inputs if value and _constant(value) is None]
        follows = bool(computed) and all(value.producer() in chosen for value in computed)
        if _is_convolution(node) or (node.op_type in _BETWEEN_CONVOLUTIONS and follows):
            chosen[node] = node
    return list(chosen.values())


def int8_share(path: Path) -> float:
    """Return the share of a file's kernel and embedding weights that are stored in 8 bits.

    The kernel that embeds an image's patches is not counted, as it stays in float32 on purpose.
    """
    int8_sizes, float_sizes = {}, {}
    for node in ir.load(path).graph.all_nodes():
        is_weighted = node.op_type in _WEIGHTED_OPS and not _embeds_patches(node)
        for value in node.inputs:
            tensor = _constant(value)
            if tensor is None or len(tensor.shape) < 2:
                continue
            if tensor.dtype in _INT8_TYPES:
                int8_sizes[value] = tensor.size
            elif tensor.dtype.is_floating_point() and is_weighted:
                float_sizes[value] = tensor.size
    in_int8, in_float = sum(int8_sizes.values()), sum(float_sizes.values())
    return in_int8 / (in_int8 + in_float) if in_float else 1.0


def _is_convolution(node: ir.Node) -> bool:
    return (
        node.op_type == "Conv"
        and _constant(node.inputs[1]) is not None
        and not _embeds_patches(node)
    )


def _embeds_patches(node: ir.Node) -> bool:
    if node.op_type != "Conv" or (kernel := _constant(node.inputs[1])) is None:
        return False
    return is_patch_embedding(kernel.shape.numpy()[2:], node.attributes.get_ints("strides", [1]))


def _constant(value: ir.Value | None) -> ir.TensorProtocol | None:
    """Return the values of an initializer, or of a `Constant` node's output."""
    return ir.convenience.get_const_tensor(value) if value else None
