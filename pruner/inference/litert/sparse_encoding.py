"""Rewrites the weights of a dense LiteRT model in LiteRT's sparse encoding.

The converter has an experimental option for this, but it also encodes weights that the sparse
kernels then multiply wrongly, or that the default delegate refuses to load.
"""

from collections import defaultdict
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
from ai_edge_litert import schema_py_generated as schema
from numpy.typing import NDArray

from pruner.inference.litert.weight_names import WeightNames
from pruner.packing.blocks import Tiling

_Op = schema.BuiltinOperator
# The axes of each op's weights, listed in Keras's order.
_KERAS_AXES = {
    _Op.FULLY_CONNECTED: (1, 0),
    _Op.CONV_2D: (1, 2, 3, 0),
    _Op.DEPTHWISE_CONV_2D: (1, 2, 3, 0),
    _Op.TRANSPOSE_CONV: (1, 2, 0, 3),
    _Op.CONV_3D: None,
    _Op.CONV_3D_TRANSPOSE: None,
    _Op.BATCH_MATMUL: None,
}
_WEIGHTS_OPERAND = 1
_DTYPES = {schema.TensorType.FLOAT32: "float32", schema.TensorType.INT8: "int8"}
# Before LiteRT 2.4.1, XNNPACK reads sparse int8 weights as if they were dense. Those runtimes
# know FULLY_CONNECTED only up to version 14, so they refuse a file that asks for 15.
_SPARSE_FULLY_CONNECTED_VERSION = {"float32": 8, "int8": 15}

KERNEL_BLOCK = {"float32": 4, "int8": 16}
"""The block that each sparse kernel needs: this many consecutive inputs of one output."""
LOWEST_FAST_SPARSITY, LOWEST_FAST_SPARSITY_IN_CACHE, CACHE_BYTES = 0.8, 0.9, 1 << 20
"""The sparsity below which the dense kernels, with their wider vector instructions, are faster.

It is higher for a weight that is small enough to stay in the CPU's cache.
"""
LOWEST_PRUNED_SPARSITY = 0.3
MOST_INT8_BLOCKS = 255
"""The int8 kernel keeps each block's position, and each row's count of blocks, in one byte."""

_ONLY_ON_REQUEST = (
    "int8 zeros are stored and multiplied like other weights, so that older runtimes can run the "
    "file; for LiteRT 2.4.1 or later, leave them out with --sparse-int8 (sparse_int8=True), or "
    "in a recipe with `quantize: sparse-int8`"
)
_FULL_INTEGER = (
    "a full-integer file stores and multiplies zeros like other weights, so they gain neither "
    "size nor speed; narrower layers gain both"
)


@dataclass(frozen=True)
class ExportedWeight:
    shape: tuple[int, ...]
    """In Keras's order: any spatial axes, inputs, outputs."""
    dtype: str
    sparsity: float
    encoding: Literal["sparse", "expanded on loading", "dense"]
    """Only `sparse` runs on a sparse kernel. `expanded on loading` only makes the file smaller."""
    obstacle: str | None
    """Why a pruned weight does not run on a sparse kernel."""
    name: str | None = None
    """The weight's name in the model, unless the converter changed it beyond recognition."""


def encode_sparse(model: Any, names: WeightNames, sparse_int8: bool) -> list[ExportedWeight]:
    """Encode the pruned weights of an unpacked flatbuffer in place, and describe every weight."""
    outcomes = [
        _encode_weight(model, graph, index, readers, names, sparse_int8)
        for graph in model.subgraphs
        for index, readers in _weights_and_readers(model, graph).items()
    ]
    in_use = {tensor.buffer for graph in model.subgraphs for tensor in graph.tensors}
    in_use |= {entry.buffer for entry in model.metadata or ()}
    for index in set(range(len(model.buffers))) - in_use:
        model.buffers[index].data = None
    return outcomes


def _weights_and_readers(model: Any, graph: Any) -> dict[int, list[Any]]:
    """Map the index of each constant that is used only as a weight to the operators that use it."""
    readers = defaultdict(list)
    other_uses = set(graph.outputs)
    for operator in graph.operators:
        for position, index in enumerate(() if operator.inputs is None else operator.inputs):
            if position == _WEIGHTS_OPERAND and _kind(model, operator) in _KERAS_AXES:
                readers[index].append(operator)
            else:
                other_uses.add(index)
    return {
        index: operators
        for index, operators in readers.items()
        if index not in other_uses
        and graph.tensors[index].type in _DTYPES
        and model.buffers[graph.tensors[index].buffer].data is not None
    }


def _kind(model: Any, operator: Any) -> int:
    return int(model.operatorCodes[operator.opcodeIndex].builtinCode)


def _encode_weight(
    model: Any, graph: Any, index: int, readers: list[Any], names: WeightNames, sparse_int8: bool
) -> ExportedWeight:
    tensor, kinds = graph.tensors[index], [_kind(model, reader) for reader in readers]
    dtype = _DTYPES[tensor.type]
    values = np.frombuffer(model.buffers[tensor.buffer].data, dtype).reshape(tensor.shape)
    kernel = values.transpose(axes) if (axes := _KERAS_AXES[kinds[0]]) else values
    sparsity = 1 - np.count_nonzero(values) / values.size
    weight = ExportedWeight(kernel.shape, dtype, sparsity, "dense", None, names.find(kernel))
    if sparsity < LOWEST_PRUNED_SPARSITY:
        return weight

    if graph.tensors[readers[0].inputs[0]].type == schema.TensorType.INT8:
        return replace(weight, obstacle=_FULL_INTEGER)
    if set(kinds) != {_Op.FULLY_CONNECTED}:
        obstacle = (
            "LiteRT's sparse kernels serve Dense layers, not convolutions or batched products"
        )
        weight = replace(weight, obstacle=obstacle)
    elif obstacle_in_values := _obstacle(values):
        weight = replace(weight, obstacle=obstacle_in_values)
    elif dtype == "int8" and not sparse_int8:
        return replace(weight, obstacle=_ONLY_ON_REQUEST)
    else:
        _store(model, tensor, _Compressed.of(values, KERNEL_BLOCK[dtype]))
        for reader in readers:
            code = model.operatorCodes[reader.opcodeIndex]
            code.version = max(code.version, _SPARSE_FULLY_CONNECTED_VERSION[dtype])
        return replace(weight, encoding="sparse")

    if dtype == "float32":  # The default delegate cannot expand int8 weights.
        blocks = [block for block in (1, 2, 4, 8, 16, 32) if values.shape[-1] % block == 0]
        smallest = min((_Compressed.of(values, block) for block in blocks), key=lambda e: e.nbytes)
        if smallest.nbytes < values.nbytes:
            _expand_on_loading(model, graph, index, readers)
            _store(model, tensor, smallest)
            return replace(weight, encoding="expanded on loading")
    return weight


def _obstacle(values: NDArray[Any]) -> str | None:
    """Return why a weight of `[outputs, inputs]` cannot use a sparse kernel, or None if it can."""
    dtype, inputs = values.dtype.name, values.shape[1]
    block = KERNEL_BLOCK[dtype]
    if inputs % block:
        return f"the sparse {dtype} kernel needs a multiple of {block} inputs"
    kept = _kept_blocks(values, block)
    if dtype == "int8" and max(kept.shape[1] - 1, kept.sum(axis=1).max()) > MOST_INT8_BLOCKS:
        most = (MOST_INT8_BLOCKS + 1) * block
        return f"the sparse int8 kernel takes up to {most} inputs, and no output that keeps all"
    lowest = LOWEST_FAST_SPARSITY_IN_CACHE if values.nbytes < CACHE_BYTES else LOWEST_FAST_SPARSITY
    if round(1 - kept.mean(), 2) < lowest:
        return (
            f"for {dtype} weights to run faster, prune with `block: [{block}, 1]` "
            f"and a sparsity of {lowest:.0%} or more"
        )
    return None


def _kept_blocks(values: NDArray[Any], block: int) -> NDArray[np.bool_]:
    rows = values.reshape(-1, values.shape[-1])
    return Tiling(rows.shape, (1, block)).kept_blocks(rows != 0)


@dataclass(frozen=True)
class _Compressed:
    """Compressed sparse rows, with blocks along the last axis."""

    blocks: NDArray[Any]
    row_starts: NDArray[Any]
    positions: NDArray[Any]

    @classmethod
    def of(cls, values: NDArray[Any], block: int) -> "_Compressed":
        kept = _kept_blocks(values, block)
        row_starts = np.concatenate([[0], kept.sum(axis=1).cumsum()])
        blocks = values.reshape(-1, block)[kept.ravel()]
        return cls(blocks, _narrowed(row_starts), _narrowed(np.nonzero(kept)[1]))

    @property
    def nbytes(self) -> int:
        return self.blocks.nbytes + self.row_starts.nbytes + self.positions.nbytes


def _narrowed(indices: NDArray[Any]) -> NDArray[Any]:
    smallest = np.min_scalar_type(indices.max(initial=0))
    return indices.astype(smallest if smallest.itemsize < 4 else np.int32)


def _store(model: Any, tensor: Any, compressed: _Compressed) -> None:
    def dense_axis(size: int) -> Any:
        return schema.DimensionMetadataT(schema.DimensionType.DENSE, size)

    def vector(indices: NDArray[Any]) -> tuple[int, Any]:
        name = f"{indices.dtype.name.capitalize()}Vector"
        return getattr(schema.SparseIndexVector, name), getattr(schema, f"{name}T")(indices)

    block, last_axis = compressed.blocks.shape[1], len(tensor.shape) - 1
    rows = schema.DimensionMetadataT(
        schema.DimensionType.SPARSE_CSR,
        0,
        *vector(compressed.row_starts),
        *vector(compressed.positions),
    )
    axes = [*map(dense_axis, tensor.shape[:-1]), rows, *([dense_axis(block)] if block > 1 else [])]
    tensor.sparsity = schema.SparsityParametersT(
        traversalOrder=list(range(len(axes))),
        blockMap=[last_axis] if block > 1 else [],
        dimMetadata=axes,
    )
    # Equal constants share a buffer, so the old one may still be needed.
    tensor.buffer = len(model.buffers)
    model.buffers.append(schema.BufferT(compressed.blocks.ravel().view(np.uint8)))


def _expand_on_loading(model: Any, graph: Any, index: int, readers: list[Any]) -> None:
    """Put a DENSIFY operator, which runs once, between a tensor and its readers."""
    if _Op.DENSIFY not in (code.builtinCode for code in model.operatorCodes):
        code = schema.OperatorCodeT(deprecatedBuiltinCode=_Op.DENSIFY, builtinCode=_Op.DENSIFY)
        model.operatorCodes.append(code)
    opcode = [code.builtinCode for code in model.operatorCodes].index(_Op.DENSIFY)
    stored, expanded = graph.tensors[index], len(graph.tensors)
    graph.tensors.append(schema.TensorT(stored.shape, stored.type, name=stored.name + b"/dense"))
    for operator in readers:
        operator.inputs[_WEIGHTS_OPERAND] = expanded
    densify = schema.OperatorT(opcode, inputs=[index], outputs=[expanded])
    graph.operators.insert(graph.operators.index(readers[0]), densify)
