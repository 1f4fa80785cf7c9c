"""Interprets the graph of a functional model, with any kind of value in place of its tensors."""

from collections.abc import Callable, Sequence
from typing import Any

import keras

from pruner.errors import PrunerError
from pruner.models.keras.channels._internals import graph_of, nodes_of


def require_graph(model: keras.Model) -> keras.Model:
    """Return the functional model that `model` runs. An error says why it has none."""
    if (graph := graph_of(model)) is not None:
        return graph
    if type(model).call is keras.Sequential.call:
        why = "Keras has no graph of its layers. Start it with keras.Input"
    else:
        why = (
            "it has a `call` method of its own, which hides how its layers are connected. "
            "Call the same layers on a keras.Input and pass keras.Model(inputs, outputs)"
        )
    raise PrunerError(
        f"model {model.name!r} cannot be shrunk: {why}, or prune it in blocks with `sparsity`"
    )


def run_graph(
    graph: keras.Model,
    inputs: Sequence[Any],
    apply: Callable[[Any, tuple[Any, ...], dict[str, Any]], Any],
) -> list[Any]:
    """Compute the values of a graph's outputs from those of its inputs.

    For each call of a layer, `apply(node, args, kwargs)` gets the arguments with values in the
    place of tensors, and returns the values of the layer's outputs.
    """
    known = dict(zip(map(id, graph.inputs), inputs, strict=True))

    def value_of(value: Any) -> Any:
        return known[id(value)] if isinstance(value, keras.KerasTensor) else value

    for node in nodes_of(graph):
        arguments = node.arguments.args, node.arguments.kwargs
        outputs = apply(node, *keras.tree.map_structure(value_of, arguments))
        known.update(zip(map(id, node.outputs), keras.tree.flatten(outputs), strict=True))
    return [value_of(tensor) for tensor in graph.outputs]
