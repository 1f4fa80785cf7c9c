"""Loads a SavedModel only if its graph can neither touch a file nor call Python.

Loading runs initializers and restore functions, so the whole graph is checked first, and not
just its signature. An op passes only if it is known to be harmless.
"""

import re
from collections.abc import Collection, Iterable, Iterator
from functools import cache
from pathlib import Path
from typing import Any

import tensorflow as tf
from google.protobuf.message import Message

from pruner.errors import PrunerError
from pruner.models.errors import cause_of
from pruner.models.graph._internals import meta_graphs, op_definition
from pruner.models.graph.copying import CALLS, functions_in
from pruner.recipes.validation import shorten

_HARMLESS = re.compile(
    r"""
    # Calls and control flow. The functions that they name are checked in turn.
    (Stateful)?PartitionedCall | If | Case | While | DeviceIndex | Enter
    | Assert | CheckNumerics(V2)? | PreventGradient | GuaranteeConst | Empty | DeepCopy | Print
    # Variables, tables and arrays in memory.
    | VarHandleOp | VarIsInitializedOp | Variable(V2|Shape)? | (Read|Assign(Add|Sub)?)VariableOp
    | Resource(Gather|Scatter|Apply|SparseApply|StridedSlice)\w* | DestroyResourceOp
    | DisableCopyOnRead | (Anonymous)?(Mutable(Dense)?)?HashTable(OfTensors)?(V2)?
    | InitializeTableV2 | LookupTable\w+ | TensorArray\w*V3 | Stack(Push|Pop)?V2 | CudnnRNN\w*
    # Random numbers.
    | Random(Uniform|UniformInt|StandardNormal|Gamma|PoissonV2|Shuffle) | TruncatedNormal
    | Multinomial | RngReadAndSkip | StatelessRandomGetAlg | SampleDistortedBoundingBox(V2)?
    # Text and encoded values that come in as tensors.
    | String\w+ | AsString | Substr | ReduceJoin | (Static)?Regex\w+ | Unicode\w+ | Parse\w+
    | Decode(AndCropJpeg|Base64|Bmp|CSV|Gif|Image|Jpeg|PaddedRaw|Png|Raw|Wav|WebP)
    | EncodeBase64 | ExtractJpegShape | ShardedFilename | (Scalar|Histogram|Merge)Summary
    # Arithmetic that takes an option as text.
    | Einsum | GatherNd | (Tensor)?Scatter\w+ | DataFormat\w+ | RaggedTensorToTensor | RaggedCross
    | SparseCrossV2 | \w+SetOperation | ScaleAndTranslate(Grad)? | ImageProjectiveTransformV[23]
    """,
    re.VERBOSE,
)
_TERMINAL = (b"stdout", b"stderr", b"log(info)", b"log(warning)", b"log(error)")
_RESTORING = frozenset({"RestoreV2"})
_SAVING = _RESTORING | {"SaveV2", "MergeV2Checkpoints"}
_NOTHING: frozenset[str] = frozenset()


def load_checked(folder: Path) -> Any:
    """Load a SavedModel with `tf.saved_model.load`, once `check_harmless` has passed it."""
    several = len(check_harmless(folder)) > 1
    try:
        return tf.saved_model.load(str(folder), tags=[tf.saved_model.SERVING] if several else None)
    except Exception as error:  # A damaged graph can fail anywhere in the loader.
        raise PrunerError(f"TensorFlow cannot load {folder}: {cause_of(error)}") from error


def check_harmless(folder: Path) -> list[Any]:
    """Refuse a SavedModel with an op that may touch a file or call Python. Return its graphs."""
    try:
        graphs = meta_graphs(folder)
    except OSError as error:
        raise PrunerError(f"the graph of {folder} is damaged: {cause_of(error)}") from error
    for graph in graphs:
        for op in _OpAudit(graph).unsafe_ops():
            raise PrunerError(
                f"{folder} is not run, because its graph has the op {shorten(op)}, which may read "
                "or write files or call Python. Export the model without that op, or prune it by "
                "magnitude with no calibration or evaluation, which runs nothing"
            )
    return graphs


class _OpAudit:
    """Finds the ops of a meta graph that are not known to be harmless.

    The ops that save and restore a checkpoint are allowed only where the model's saver alone runs
    them.
    """

    def __init__(self, meta_graph: Any) -> None:
        self._meta_graph = meta_graph
        self._nodes = {node.name: node for node in meta_graph.graph_def.node}
        self._functions: dict[str, list[Any]] = {}
        for function in meta_graph.graph_def.library.function:
            self._functions.setdefault(function.signature.name, []).append(function)
        self._checked: set[tuple[str, frozenset[str]]] = set()

    def unsafe_ops(self) -> Iterator[str]:
        yield from self._in_main_graph()
        meta_graph, library = self._meta_graph, self._meta_graph.graph_def.library
        holders = (meta_graph.object_graph_def, *library.gradient, *library.registered_gradients)
        named = set(_texts(holders))
        reached = {name for name, _ in self._checked}
        for name, functions in self._functions.items():
            # The optimizer may swap a function for any other that implements the same API.
            is_swappable = any("api_implements" in function.attr for function in functions)
            if name in named or name not in reached or is_swappable:
                yield from self._in_function(name, _NOTHING)

    def _in_main_graph(self) -> Iterator[str]:
        meta_graph, saver = self._meta_graph, self._meta_graph.saver_def
        collections = (held.node_list for held in meta_graph.collection_def.values())
        served = self._ancestors(_texts([*meta_graph.signature_def.values(), *collections]))
        restoring = self._ancestors([saver.restore_op_name])
        for node in meta_graph.graph_def.node:
            if node.name in served:
                allowed = _NOTHING
            elif node.name in restoring:
                allowed = _RESTORING if _takes(node, saver.filename_tensor_name) else _NOTHING
            else:
                allowed = _SAVING  # No loader runs it.
            yield from self._in_node(node, allowed)

    def _in_node(self, node: Any, allowed: frozenset[str]) -> Iterator[str]:
        if node.op == "PrintV2":
            if "output_stream" in node.attr and node.attr["output_stream"].s not in _TERMINAL:
                yield node.op
        elif node.op not in allowed:
            yield from self._in_callee(node.op, _NOTHING)
        for name in functions_in(node.attr.values()):
            yield from self._in_callee(name, allowed if node.op in CALLS else _NOTHING)

    def _in_callee(self, name: str, allowed: frozenset[str]) -> Iterator[str]:
        if name in self._functions and op_definition(name) is None:
            yield from self._in_function(name, allowed)
        elif not _is_harmless(name):
            yield name

    def _in_function(self, name: str, allowed: frozenset[str]) -> Iterator[str]:
        if (name, allowed) in self._checked:
            return
        self._checked.add((name, allowed))
        for function in self._functions[name]:
            prefix = next((argument.name for argument in function.signature.input_arg), "")
            for node in function.node_def:
                is_other_file = allowed == _RESTORING and node.input[:1] != [prefix]
                yield from self._in_node(node, _NOTHING if is_other_file else allowed)

    def _ancestors(self, tensors: Iterable[str]) -> Collection[str]:
        found, waiting = set(), list(tensors)
        while waiting:
            name = _node_name(waiting.pop())
            if name in self._nodes and name not in found:
                found.add(name)
                waiting.extend(self._nodes[name].input)
        return found


@cache
def _is_harmless(op: str) -> bool:
    """Return whether an op is on the list of harmless ones, or has no state and takes no text.

    Without either, an op cannot name a file, a host or a Python function.
    """
    if (definition := op_definition(op)) is None:
        return False
    takes_text = any(argument.type == tf.string for argument in definition.input_arg) or any(
        "string" in attr.type and not attr.HasField("allowed_values") for attr in definition.attr
    )
    return bool(_HARMLESS.fullmatch(op)) or not (definition.is_stateful or takes_text)


def _takes(node: Any, tensor: str) -> bool:
    """Return whether `tensor` is the node's first input."""
    return bool(node.input) and _node_name(node.input[0]) == _node_name(tensor)


def _node_name(tensor: str) -> str:
    return tensor.removeprefix("^").partition(":")[0]


def _texts(values: Iterable[Any]) -> Iterator[str]:
    """Yield every string in some protocol buffers, at any depth."""
    for value in values:
        if isinstance(value, str):
            yield value
        elif isinstance(value, Message):
            yield from _texts(field for _, field in value.ListFields())
        elif hasattr(value, "items"):
            yield from _texts([*value, *value.values()])
        elif not isinstance(value, bytes | int | float):
            yield from _texts(value)
