"""The private Keras names that reading a model's graph needs. A test fails if one moves."""

from typing import Any

import keras
from keras.src.models.functional import Functional


def graph_of(model: Any) -> keras.Model | None:
    """Return the functional model that `model` runs, or None if it has any other `call`."""
    if type(model).call is keras.Sequential.call:
        return model._functional
    return model if type(model).call is Functional.call else None


def nodes_of(graph: keras.Model) -> list[Any]:
    """List the calls of layers and ops in running order."""
    by_depth = sorted(graph._nodes_by_depth.items(), reverse=True)
    return [node for _, nodes in by_depth for node in nodes if not node.is_input]


RUN_GRAPH = "_run_through_graph"
"""The method `(inputs, operation_fn)` by which a functional model calls its layers in order."""


def input_layer_of(tensor: keras.KerasTensor) -> keras.layers.InputLayer:
    return tensor._keras_history.operation


def built_in_name(operation: keras.Operation) -> str | None:
    """Return `Add` for a layer of Keras itself, `ops.Add` for one of its ops, or else None."""
    kind = type(operation)
    if kind.__module__.startswith("keras.src.layers."):
        return kind.__name__
    if kind.__module__.startswith(("keras.src.ops.", "keras.src.activations.")):
        return f"ops.{kind.__name__}"
    return None


def layers_within(operation: keras.Operation) -> list[keras.Layer]:
    """List a layer and all its sublayers, each parent before its children. An op has none."""
    return list(operation._flatten_layers()) if isinstance(operation, keras.Layer) else []


def lambda_arguments(layer: keras.layers.Lambda) -> dict[str, Any]:
    """Return a Lambda's arguments. Its config holds only bytecode, without the globals it uses."""
    return {
        "function": layer.function,
        "output_shape": layer._output_shape,
        "mask": layer.mask,
        "arguments": dict(layer.arguments),
    }
