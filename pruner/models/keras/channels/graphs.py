"""Runs the graph of a functional model on stand-ins for its tensors."""

from collections.abc import Callable, Sequence
from typing import Any

import keras

from pruner.errors import PrunerError
from pruner.models.keras.channels._internals import graph_of, nodes_of


def require_graph(model: keras.Model) -> keras.Model:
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


def replay(
    graph: keras.Model,
    inputs: Sequence[Any],
    apply: Callable[[Any, tuple[Any, ...], dict[str, Any]], Any],
) -> list[Any]:
    """The stand-ins for the outputs, given those for the inputs and `apply(node, args, kwargs)`."""
    known = dict(zip(map(id, graph.inputs), inputs, strict=True))

    def override(value: Any) -> Any:
        return known[id(value)] if isinstance(value, keras.KerasTensor) else value

    for node in nodes_of(graph):
        arguments = node.arguments.args, node.arguments.kwargs
        outputs = apply(node, *keras.tree.map_structure(override, arguments))
        known.update(zip(map(id, node.outputs), keras.tree.flatten(outputs), strict=True))
    return [override(tensor) for tensor in graph.outputs]
