"""Copies a model's structure and state, custom layers included, with changes to its layers."""

import inspect
import tempfile
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras

from pruner._internals import own_weights
from pruner.errors import PrunerError
from pruner.models.errors import cause_of
from pruner.models.keras._internals import (
    built_in_name,
    graph_of,
    input_layer_of,
    lambda_arguments,
    layers_within,
)
from pruner.models.keras.functional import Bypass, Node, needed_nodes, run_graph


def copy_model(
    model: keras.Model,
    changes_to: Callable[[keras.Operation], dict[str, Any]],
    value_of: Callable[[keras.Variable], Any],
    bypasses: Sequence[Bypass] = (),
) -> keras.Model:
    """Build a copy of `model` that shares nothing with it.

    `changes_to` gives the keys to change in a layer's config, and `value_of` gives the values for
    the copy of a variable. A bypass uses a block's input in place of its output, and the layers
    that are then not needed are left out.
    """
    copies: dict[int, Any] = {}

    def copy(old: Any) -> Any:
        if id(old) not in copies:
            copies[id(old)] = new_copy(old)
        return copies[id(old)]

    def new_copy(old: Any) -> Any:
        if type(old) is keras.layers.TimeDistributed:
            return keras.layers.TimeDistributed(copy(old.layer), **keras.Layer.get_config(old))
        graph = graph_of(old)  # Only a functional or Sequential model has one.
        return _from_config(old, changes_to(old)) if graph is None else copy_graph(old, graph)

    def copy_graph(old: keras.Model, graph: keras.Model) -> keras.Model:
        inputs = [copy(input_layer_of(tensor)).output for tensor in graph.inputs]
        nodes = needed_nodes(graph, bypasses)
        if isinstance(old, keras.Sequential):
            layers = [copy(node.operation) for node in nodes] or [keras.layers.Identity()]
            return keras.Sequential([*inputs, *layers], name=old.name)
        needed = set(map(id, nodes))

        def call_copy(node: Node, *arguments: Any) -> Any:
            if id(node) not in needed:
                return [None] * len(node.outputs)
            args, kwargs = keras.tree.map_structure(
                lambda x: value_of(x) if isinstance(x, keras.Variable) else x, arguments
            )
            return copy(node.operation)(*args, **kwargs)

        outputs = run_graph(graph, inputs, call_copy, bypasses, _named_if_output)
        pack = keras.tree.pack_sequence_as
        try:
            return keras.Model(
                pack(graph.input, inputs), pack(graph.output, outputs), name=old.name
            )
        except ValueError as error:
            raise PrunerError(
                f"model {old.name!r} cannot be rebuilt with these changes: {cause_of(error)}"
            ) from error

    copy(model)
    # Parents come first, because setting a layer's `trainable` sets its children's.
    pairs = list(_layer_pairs(model, copies))
    for old, new in pairs:
        _copy_flags(old, new)
    for old, new in pairs:
        _copy_state(old, new, value_of)
    return copies[id(model)]


def _named_if_output(bypass: Bypass, before: keras.KerasTensor, after: Any) -> keras.KerasTensor:
    """Return `before`, the input of a bypassed block, in place of its output `after`.

    If that was an output of the model, its name stays, since losses and exports refer to it.
    """
    for output, name in zip(bypass.graph.outputs, bypass.graph.output_names, strict=True):
        if output is bypass.output:
            return keras.layers.Identity(name=name, dtype=before.dtype)(before)
    return before


def _from_config(old: Any, changes: dict[str, Any]) -> Any:
    try:
        if type(old) is keras.layers.Lambda:
            return keras.layers.Lambda(**lambda_arguments(old), **keras.Layer.get_config(old))
        config = {key: _detached(value) for key, value in old.get_config().items()} | changes
        if built_in_name(old):  # So that Keras builds its inner layers for their new widths.
            config = {key: _unbuilt(value) for key, value in config.items()}
        if built_in_name(old) and callable(getattr(old, "activation", None)):
            config["activation"] = old.activation
        with keras.saving.custom_object_scope(_custom_objects(old)):
            new = type(old).from_config(config)
    except Exception as error:  # This runs the user's code.
        raise PrunerError(
            f"{old.name!r} ({type(old).__name__}) cannot be rebuilt from its config, so the model "
            f"cannot be copied. Give it a get_config and a from_config that work: {cause_of(error)}"
        ) from error
    new.name = old.name
    return new


def _detached(value: Any) -> Any:
    """Serialise any layers in a config value, so that the copy does not share them."""
    holds_layers = any(isinstance(each, keras.Layer) for each in keras.tree.flatten(value))
    return keras.saving.serialize_keras_object(value) if holds_layers else value


def _unbuilt(value: Any) -> Any:
    """Return a config value without the input shape, if it is a serialised layer."""
    if isinstance(value, dict) and "build_config" in value:
        return {key: each for key, each in value.items() if key != "build_config"}
    return value


def _custom_objects(layer: Any) -> dict[str, Any]:
    """Collect from a live layer the custom classes and functions that its config may name."""
    parts = layers_within(layer)
    found = {}
    for value in (*parts, *(value for part in parts for value in vars(part).values())):
        if inspect.isfunction(value) or hasattr(type(value), "from_config"):
            source = value if inspect.isfunction(value) else type(value)
            if not source.__module__.startswith("keras."):
                found[keras.saving.get_registered_name(source)] = source
    return found


def _layer_pairs(old: keras.Layer, copies: dict[int, Any]) -> Iterator[tuple[Any, Any]]:
    """Yield each layer at any depth with its copy, parents first."""
    new = copies[id(old)]
    if graph_of(old) is None:
        yield from _zip_parts(old, layers_within(old), layers_within(new))
    else:
        yield old, new
        for layer in old.layers:
            if id(layer) in copies:
                yield from _layer_pairs(layer, copies)


def _copy_flags(old: keras.Layer, new: keras.Layer) -> None:
    new.name = old.name
    if new.trainable != old.trainable:
        new.trainable = old.trainable
    if new.dtype_policy != old.dtype_policy:
        new.dtype_policy = old.dtype_policy
    if getattr(old, "lora_enabled", False) and not new.lora_enabled:
        new.enable_lora(old.lora_rank, old.lora_alpha)


def _copy_state(old: Any, new: Any, value_of: Callable[[keras.Variable], Any]) -> None:
    if hasattr(old, "get_vocabulary"):  # An adapted vocabulary is in neither config nor weights.
        store: dict[str, Any] = {}
        old.save_own_variables(store)
        new.load_own_variables(store)
        with tempfile.TemporaryDirectory() as folder:
            old.save_assets(folder)
            new.load_assets(folder)

    sources, targets = own_weights(old), own_weights(new)
    if sorted(v.name for v in sources) == sorted(v.name for v in targets):
        # Quantising a built layer leaves its weights in another order than building it does.
        sources, targets = (sorted(each, key=lambda v: v.name) for each in (sources, targets))
    for source, target in _zip_parts(old, sources, targets):
        target.assign(value_of(source))
        target.trainable = source.trainable
    if isinstance(new, keras.layers.Normalization):
        new.finalize_state()


def _zip_parts(layer: keras.Layer, old: list[Any], new: list[Any]) -> Iterator[tuple[Any, Any]]:
    if len(old) != len(new) or set(map(id, old)) & set(map(id, new)):
        raise PrunerError(
            f"{layer.name!r} ({type(layer).__name__}) has other weights or layers when it is "
            "rebuilt from its config, or shares the old ones, so the model cannot be copied"
        )
    return zip(old, new, strict=True)
