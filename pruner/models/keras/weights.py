"""Lists the weights of a Keras model in memory, under the names that they have in its files."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import keras

from pruner._internals import own_weights
from pruner.errors import PrunerError
from pruner.weights.keras_roles import (
    LayerFacts,
    Weight,
    describe_weights,
    family_of,
    with_unique_names,
)
from pruner.weights.tensors import TensorInfo


@dataclass(frozen=True, eq=False)
class ModelWeight:
    info: TensorInfo
    variable: keras.Variable
    layer: keras.Layer
    """The layer that owns the variable."""
    parent: keras.Layer | None = None
    """The layer or model that holds `layer`."""


def model_weights(
    model: keras.Layer, stored_names: Mapping[str, str] | None = None
) -> list[ModelWeight]:
    """List each weight of a built model once, in the order of `model.weights`.

    `stored_names` replaces the names of the weights that Keras 2 named otherwise in their file.
    """
    _check_built(model)
    found: dict[int, ModelWeight] = {}
    for prefix, attribute, layer, parent in _named_layers(model, "", "", None, set()):
        variables = own_weights(layer)
        weights = [Weight(tuple(v.shape), v.dtype, v.name) for v in variables]
        infos = describe_weights(_facts(layer, attribute), weights)
        for info, variable in zip(infos, variables, strict=True):
            # A tied weight goes to the first layer that holds it, or to a later built-in one.
            holder = found.get(id(variable))
            if holder is None or (holder.info.assumed and not info.assumed):
                named = replace(info, name=prefix + info.name)
                found[id(variable)] = ModelWeight(named, variable, layer, parent)

    unique = with_unique_names({key: weight.info for key, weight in found.items()})
    for key, info in unique.items():
        unique[key] = replace(info, name=(stored_names or {}).get(info.name, info.name))
    return [replace(found[id(v)], info=unique[id(v)]) for v in model.weights]


def _check_built(model: keras.Layer) -> None:
    if not isinstance(model, keras.Layer):
        raise PrunerError(f"expected a Keras 3 model, not {type(model).__name__}")
    # A model that only calls its parts, as a GAN's train_step does, never counts as built.
    parts_are_built = model.weights and all(layer.built for _, layer in _sublayers(model))
    if not (model.built or parts_are_built):
        raise PrunerError(
            f"model {model.name!r} is not built, so its weights do not exist yet: "
            "start it with keras.Input, or call it on a batch first"
        )


def _named_layers(
    layer: keras.Layer, prefix: str, attribute: str, parent: keras.Layer | None, visited: set[int]
) -> Iterator[tuple[str, str, keras.Layer, keras.Layer | None]]:
    """Yield each layer once: the prefix of its weights' names, its attribute, it and its parent."""
    visited.add(id(layer))
    yield prefix, attribute, layer, parent
    for held_as, sublayer in _sublayers(layer):
        if id(sublayer) not in visited:
            yield from _named_layers(sublayer, f"{prefix}{sublayer.name}/", held_as, layer, visited)


def _sublayers(layer: keras.Layer) -> Iterator[tuple[str, keras.Layer]]:
    """Yield each sublayer with the name of the attribute that holds it, if one holds it directly.

    They come in the order in which Keras saves them, so a shared layer gets the same parent here as
    in a file.
    """
    attributes = dict(vars(layer))
    if isinstance(layer, keras.Model):
        attributes["layers"] = layer.layers
    if isinstance(layer, keras.Sequential | keras.Function):
        yield from (("", sublayer) for sublayer in layer.layers)
    for name in sorted(attributes, key=lambda name: (name.startswith("_"), name)):
        value = attributes[name]
        if isinstance(value, keras.Layer):
            yield name, value
        else:
            yield from (("", sublayer) for sublayer in _layers_in(value))


def _layers_in(value: object) -> Iterator[keras.Layer]:
    if isinstance(value, keras.Layer):
        yield value
    elif isinstance(value, Mapping | list | tuple | set):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _layers_in(item)


def _facts(layer: keras.Layer, attribute: str) -> LayerFacts:
    """Return what is known of a layer, from which the roles of its weights follow."""
    built_in = (
        base.__name__
        for base in type(layer).__mro__
        if base.__module__.startswith("keras.") and family_of(base.__name__)
    )
    class_name = next(built_in, type(layer).__name__)
    config = {"equation": layer.equation} if isinstance(layer, keras.layers.EinsumDense) else {}
    if hasattr(layer, "kernel_size"):
        config["kernel_size"] = layer.kernel_size
    build_config = keras.Layer.get_build_config(layer) or {}
    return LayerFacts(class_name, f"{layer.name} {attribute}", config, build_config)
