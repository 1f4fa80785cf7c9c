"""Interprets the graph of a functional model, with any kind of value in place of its tensors."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import keras

from pruner.errors import PrunerError
from pruner.models.keras._internals import graph_of, nodes_of

Node = Any
"""One call of a layer or op, with `operation`, `arguments`, `input_tensors` and `outputs`."""


class Bypass(NamedTuple):
    """A way around a part of a functional model: its `input` is used in place of its `output`."""

    graph: keras.Model
    input: keras.KerasTensor
    output: keras.KerasTensor


def declared_inputs(model: keras.Layer) -> Any:
    """Return the model's `keras.Input` tensors, or None for a subclassed model."""
    if isinstance(model, keras.Sequential):
        return model.inputs[0]
    return model.input if isinstance(model, keras.Function) else None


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
    apply: Callable[[Node, tuple[Any, ...], dict[str, Any]], Any],
    bypasses: Iterable[Bypass] = (),
    choose: Callable[[Bypass, Any, Any], Any] = lambda bypass, before, after: before,
) -> list[Any]:
    """Compute the values of a graph's outputs from those of its inputs.

    For each call of a layer, `apply(node, args, kwargs)` gets the arguments with values in the
    place of tensors, and returns the values of the layer's outputs. The output of a bypass then
    takes the value that `choose` returns, given the values of its input and its output.
    """
    known = dict(zip(map(id, graph.inputs), inputs, strict=True))
    bypass_to = {id(bypass.output): bypass for bypass in bypasses}

    def value_of(value: Any) -> Any:
        return known[id(value)] if isinstance(value, keras.KerasTensor) else value

    for node in nodes_of(graph):
        arguments = node.arguments.args, node.arguments.kwargs
        outputs = apply(node, *keras.tree.map_structure(value_of, arguments))
        for key, value in zip(map(id, node.outputs), keras.tree.flatten(outputs), strict=True):
            bypass = bypass_to.get(key)
            known[key] = value if bypass is None else choose(bypass, value_of(bypass.input), value)
    return [value_of(tensor) for tensor in graph.outputs]


def needed_nodes(graph: keras.Model, bypasses: Iterable[Bypass]) -> list[Node]:
    """List the calls that the graph's outputs depend on if these bypasses are taken."""
    input_for = {id(bypass.output): bypass.input for bypass in bypasses}
    wanted, needed = set(map(id, graph.outputs)), []
    for node in reversed(nodes_of(graph)):
        used = wanted.intersection(map(id, node.outputs))
        wanted.update(id(input_for[key]) for key in used & input_for.keys())
        if used - input_for.keys():
            needed.append(node)
            wanted.update(map(id, node.input_tensors))
    return needed[::-1]
