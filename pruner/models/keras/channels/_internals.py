"""The private Keras names that reading a model's graph needs. A test fails if one moves."""

from typing import Any

import keras
from keras.src.models.functional import Functional


def graph_of(model: Any) -> keras.Model | None:
    """The functional model that calling `model` runs, if that is all that the call does."""
    if type(model).call is keras.Sequential.call:
        return model._functional
    return model if type(model).call is Functional.call else None


def nodes_of(graph: keras.Model) -> list[Any]:
    """Each call of a layer or op, in order, with its `operation`, `arguments` and `outputs`."""
    by_depth = sorted(graph._nodes_by_depth.items(), reverse=True)
    return [node for _, nodes in by_depth for node in nodes if not node.is_input]


def input_layer_of(tensor: keras.KerasTensor) -> keras.layers.InputLayer:
    return tensor._keras_history.operation


def stock_name(operation: keras.Operation) -> str | None:
    """`Add` for a layer of Keras itself, `ops.Add` for one of its ops, and None for any other."""
    kind = type(operation)
    if kind.__module__.startswith("keras.src.layers."):
        return kind.__name__
    if kind.__module__.startswith(("keras.src.ops.", "keras.src.activations.")):
        return f"ops.{kind.__name__}"
    return None


def layers_within(operation: keras.Operation) -> list[keras.Layer]:
    """A layer and all that it holds, each parent before its children. An op has none."""
    return list(operation._flatten_layers()) if isinstance(operation, keras.Layer) else []


def lambda_arguments(layer: keras.layers.Lambda) -> dict[str, Any]:
    """The live functions. A config holds only their bytecode, without the names that it uses."""
    return {
        "function": layer.function,
        "output_shape": layer._output_shape,
        "mask": layer.mask,
        "arguments": dict(layer.arguments),
    }
