"""Finds the groups of a model by following every channel through its graph."""

import inspect
from collections import defaultdict
from collections.abc import Mapping
from functools import partial
from typing import Any

import keras

from pruner.models.keras._internals import (
    built_in_name,
    graph_of,
    input_layer_of,
    layers_within,
)

# Importing these registers their rules.
from pruner.models.keras.channels import attention, kernels, norms, recurrent, shapes  # noqa: F401
from pruner.models.keras.channels.dependencies import ChannelDependencies
from pruner.models.keras.channels.rules import (
    RULES,
    Axes,
    ConfigValue,
    LayerCall,
    NotUnderstoodError,
    Rule,
    TensorChannels,
    without,
)
from pruner.models.keras.functional import require_graph, run_graph
from pruner.models.keras.weights import model_weights
from pruner.weights.groups import Group


def find_groups(model: keras.Model, stored_names: Mapping[str, str] | None = None) -> list[Group]:
    """List the groups of a functional or Sequential model, in the order in which it makes them.

    Whichever units are cut from the groups that have no obstacle, the result gives the outputs
    of the full-size model in which the slices that read those units are zero. `stored_names` is
    as for `model_weights`.
    """
    return ChannelAnalysis(model, stored_names).dependencies.groups()


class ChannelAnalysis:
    """Applies the rules to every layer of a model, and holds what they record."""

    def __init__(self, model: keras.Model, stored_names: Mapping[str, str] | None) -> None:
        self.weights = {id(each.variable): each for each in model_weights(model, stored_names)}
        self.dependencies = ChannelDependencies()
        self.config_values: dict[int, dict[str, ConfigValue]] = defaultdict(dict)
        """By the `id` of a layer or op, the keys of its config that count channels."""

        graph = require_graph(model)
        inputs = [self._fixed(x, "it is tied to an input of the model") for x in graph.inputs]
        for output in run_graph(graph, inputs, partial(self._visit, "")):
            self._keep_whole(output, "it is an output of the model")

    def _visit(
        self, prefix: str, node: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> list[TensorChannels]:
        """Return the channels of a node's outputs. A layer with no rule keeps its own whole."""
        layer, name = node.operation, prefix + node.operation.name
        arguments = _by_name(layer, args, kwargs)
        for key, value in arguments.items():
            if key.endswith("mask"):
                self._keep_whole(value, f"'{name}' uses it as a mask")
        for value in keras.tree.flatten((args, kwargs)):
            if isinstance(value, keras.Variable):
                self._keep_whole(value, f"'{name}' uses its weights directly")

        try:
            outputs = self._follow(layer, name, arguments, node.outputs[0].shape)
        except NotUnderstoodError as error:
            reason = f"'{name}' {error}"
            self._keep_whole((args, kwargs, getattr(layer, "weights", ())), reason)
            return [self._fixed(tensor, reason) for tensor in node.outputs]
        # A rule may leave out further outputs, if it has kept their channels whole.
        outputs += [()] * (len(node.outputs) - len(outputs))
        return [
            self._matched_to_shape(*pair, name) for pair in zip(outputs, node.outputs, strict=True)
        ]

    def _follow(self, layer: Any, name: str, arguments: dict[str, Any], shape: Any) -> list[Axes]:
        """Return the channels of a layer's outputs, the first of which has this `shape`."""
        first = next(iter(arguments.values()))
        if (graph := graph_of(layer)) is not None:
            return self._enter(graph, name, first)
        if type(layer) is keras.layers.Bidirectional:  # Neither direction gives any channels.
            self._follow(layer.backward_layer, name, arguments, shape)
            return self._follow(layer.forward_layer, name, arguments, shape)
        if type(layer) is keras.layers.TimeDistributed:
            inner, one_step = layer.layer, TensorChannels(without(first.axes, 1))
            [(batch, *others)] = self._follow(
                inner,
                f"{name}/{inner.name}",
                _by_name(inner, (one_step,), {}),
                shape[:1] + shape[2:],
            )
            return [(batch, first.axes[1], *others)]
        return self._apply_rule(self._call(layer, name, arguments, shape))

    def _apply_rule(self, call: LayerCall) -> list[Axes]:
        outputs = _rule_for(call.layer)(call)
        if unknown := sorted(call.weights.keys() - call.described):
            raise NotUnderstoodError(f"has a weight, {unknown[0]}, whose role is not known")
        return outputs if isinstance(outputs, list) else [outputs]

    def _enter(self, graph: keras.Model, name: str, given: Any) -> list[Axes]:
        """Follow the channels through a nested model, whose own inputs get narrower too."""
        if isinstance(given, dict) and not isinstance(graph.input, dict):
            given = [given.get(tensor.name) for tensor in graph.inputs]
        elif isinstance(given, dict):
            given = {key: given.get(key) for key in graph.input}
        values = keras.tree.flatten(given)
        if len(values) != len(graph.inputs) or not all(
            isinstance(x, TensorChannels) for x in values
        ):
            raise NotUnderstoodError("is not given one tensor for each of its inputs")

        inputs = [
            self._matched_to_shape(x.axes, y, name)
            for x, y in zip(values, graph.inputs, strict=True)
        ]
        for channels, tensor in zip(inputs, graph.inputs, strict=True):
            shape = tuple(axis if len(axis) else None for axis in channels.axes)
            self._call(input_layer_of(tensor), name, {}, tensor.shape).counts_in_config(
                batch_shape=shape
            )
        return [x.axes for x in run_graph(graph, inputs, partial(self._visit, f"{name}/"))]

    def _call(self, layer: Any, name: str, arguments: dict[str, Any], shape: Any) -> LayerCall:
        weights = {}
        for variable in getattr(layer, "weights", ()):
            weight = self.weights[id(variable)]
            holder = "" if weight.layer is layer else f"{weight.layer.name}/"
            weights[holder + variable.name] = weight.info.name, tuple(variable.shape)
        return LayerCall(
            layer, name, arguments, shape, weights, self.dependencies, self.config_values[id(layer)]
        )

    def _matched_to_shape(self, axes: Axes, tensor: keras.KerasTensor, name: str) -> TensorChannels:
        """Check a rule's result against Keras's shape. An axis of another size becomes fixed."""
        reason = f"'{name}' gives it a size that is not known in advance"
        fixed = self._fixed(tensor, reason)
        if len(axes) != len(fixed.axes):
            self._keep_whole(TensorChannels(axes), reason)
            return fixed
        matched = []
        for axis, otherwise in zip(axes, fixed.axes, strict=True):
            if len(axis) != len(otherwise):
                self.dependencies.keep_whole(axis, reason)
            matched.append(axis if len(axis) == len(otherwise) else otherwise)
        return TensorChannels(tuple(matched))

    def _fixed(self, tensor: keras.KerasTensor, reason: str) -> TensorChannels:
        return TensorChannels(tuple(self.dependencies.fixed(size, reason) for size in tensor.shape))

    def _keep_whole(self, values: Any, reason: str) -> None:
        """Keep the channels of all tensors and weights in a nested structure."""
        for value in keras.tree.flatten(values):
            if isinstance(value, TensorChannels):
                for axis in value.axes:
                    self.dependencies.keep_whole(axis, reason)
            elif id(value) in self.weights:
                self.dependencies.keep_tensor_whole(self.weights[id(value)].info.name, reason)


def _by_name(layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """Return the arguments by parameter name, in the order of the layer's `call` method."""
    names = inspect.signature(layer.call).parameters
    given = dict(zip(names, args, strict=False)) | kwargs
    return {name: given[name] for name in names if name in given}


def _rule_for(layer: keras.Operation) -> Rule:
    kind, parts = built_in_name(layer), layers_within(layer)
    if kind is None:
        raise NotUnderstoodError(f"is a custom {type(layer).__name__}, which may mix channels")
    if any(getattr(part, "lora_enabled", False) for part in parts):
        raise NotUnderstoodError("has LoRA weights; merge them first")
    if any(part.quantization_mode for part in parts):
        raise NotUnderstoodError("is quantised; shrink the model before quantising it")
    if kind not in RULES:
        raise NotUnderstoodError(f"({kind}) is not understood, and may mix channels")
    return RULES[kind]
