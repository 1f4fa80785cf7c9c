"""Traces a user's model, and tells whether its graph is one to compile."""

import hashlib
import weakref
from collections.abc import Callable, Hashable
from typing import Any, TypeAlias

import keras
import tensorflow as tf

Model: TypeAlias = Callable[[tf.Tensor], Any]
Graph: TypeAlias = Any  # A concrete function.

# These cost about as much as moving a window, so fusing them with the blend saves most of the
# time. Beside a convolution or a matrix product there is little to save, and much to lose: XLA
# would replace TensorFlow's tuned kernels, and drop the model's assertions.
_LIGHT_OPS = frozenset(
    """
    Placeholder Const NoOp Identity IdentityN StopGradient ReadVariableOp EnsureShape Shape
    PartitionedCall StatefulPartitionedCall Cast Reshape ExpandDims Squeeze Transpose ReverseV2
    Slice StridedSlice Split SplitV ConcatV2 Pack Unpack Tile BroadcastTo Fill ZerosLike OnesLike
    AddV2 AddN BiasAdd Sub Mul RealDiv Neg Abs Square SquaredDifference Sqrt Rsqrt Pow Exp Log
    Minimum Maximum ClipByValue Sigmoid Tanh Relu Relu6 LeakyRelu Softplus Softmax Sum Mean Min Max
    Less LessEqual Greater GreaterEqual Equal NotEqual LogicalAnd LogicalOr LogicalNot SelectV2
    """.split()  # noqa: SIM905
)

_keras_graphs: weakref.WeakKeyDictionary[Any, tuple[Hashable, Graph]] = weakref.WeakKeyDictionary()


def trace(model: Model, windows: tf.TensorSpec, autograph: bool) -> Graph:
    def run(batch: tf.Tensor) -> Any:
        return model(batch)

    return tf.function(run, autograph=autograph).get_concrete_function(windows)


def try_to_trace(model: Model, windows: tf.TensorSpec) -> Graph | None:
    """The model's graph as of now, or None if it runs only eagerly.

    A Keras model keeps its graph while it has the same variables. A function is traced each time,
    since nothing else shows whether the Python values that it reads have changed.
    """
    try:
        if not isinstance(model, keras.Layer):
            return trace(model, windows, autograph=False)
        if model not in _keras_graphs or _keras_graphs[model][0] != _state(model, windows):
            graph = trace(weakref.proxy(model), windows, autograph=False)
            _keras_graphs[model] = _state(model, windows), graph
        return _keras_graphs[model][1]
    except Exception:  # If the fault is the model's own, the eager call will raise it.
        return None


def _state(model: keras.Layer, windows: tf.TensorSpec) -> Hashable:
    return windows, *(weight.value.ref() for weight in model.weights)


def is_light(graph: Graph) -> bool:
    definition = graph.graph.as_graph_def()
    bodies = [definition.node, *(function.node_def for function in definition.library.function)]
    return all(node.op in _LIGHT_OPS for body in bodies for node in body)


def fingerprint(graph: Graph) -> Hashable:
    """Equal for two traces that compute the same, in the same order, from the same variables."""
    operations = graph.graph.get_operations()
    numbers = {operation: number for number, operation in enumerate(operations)}

    def sources(tensors: list[tf.Tensor]) -> list[tuple[int, int]]:
        return [(numbers[tensor.op], tensor.value_index) for tensor in tensors]

    # Names, and attributes that begin with an underscore, hold counters that differ each time.
    digest = hashlib.sha256(repr(sources(graph.outputs)).encode())
    for operation in operations:
        digest.update(repr((operation.type, sources(operation.inputs))).encode())
        for name, value in sorted(operation.node_def.attr.items()):
            if not name.startswith("_"):
                digest.update(name.encode() + value.SerializeToString(deterministic=True))
    # A compiled program holds what it captured, so those ids are not given to anything else.
    return digest.digest(), *map(id, graph.captured_inputs)
