"""Lets a layer whose sublayers were replaced by block-sparse ones be saved and loaded.

Keras loads a layer such as `MultiHeadAttention` by running its constructor and `build`, which make
dense sublayers again. So a converted layer gets a subclass of its class, whose config also says
which sublayers to replace once they exist.
"""

from functools import cache
from typing import Any, ClassVar

import keras

from pruner.errors import PrunerError
from pruner.inference.block_sparse._internals import PLAIN_MODELS, overwrite
from pruner.inference.block_sparse.base import FORMAT_VERSION, BlockSparseLayer, without_version
from pruner.inference.block_sparse.structure import sublayers
from pruner.models.keras._internals import layers_within

_register = keras.saving.register_keras_serializable("pruner", "WithBlockSparseLayers")


@_register
class WithBlockSparseLayers(keras.Layer):
    """Changes only how a layer is stored. `converted_class` mixes it into the layer's class."""

    original_class: ClassVar[Any] = None

    def get_config(self) -> dict[str, Any]:
        # Keras makes no automatic config for a class that overrides `get_config`, as this one does.
        as_original = object.__new__(self.original_class)
        object.__setattr__(as_original, "__dict__", vars(self))
        stored = keras.saving.serialize_keras_object(as_original)
        # Keras stores these again beside this config, and applies them after the replacement.
        left_out = ("build_config", "compile_config", "shared_object_id")
        return {
            "format_version": FORMAT_VERSION,
            "name": self.name,
            "original": {key: value for key, value in stored.items() if key not in left_out},
            **_describe(self),
        }

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> keras.Layer:
        config = without_version(config, cls.__name__)
        original = cls.original_class
        known = {keras.saving.get_registered_name(original): original} if original else None
        layer = keras.saving.deserialize_keras_object(config["original"], custom_objects=known)
        _restore(layer, config)
        return layer


@cache
def converted_class(original: type) -> type:
    """Return the class for a layer of class `original` that holds block-sparse layers."""
    if original in PLAIN_MODELS or issubclass(original, WithBlockSparseLayers):
        return original
    namespace = {"original_class": original, "__module__": __name__}
    converted: type = _register(
        type(original.__name__, (WithBlockSparseLayers, original), namespace)
    )
    _register(WithBlockSparseLayers)  # Many classes are saved under the name; this one loads it.
    return converted


def _describe(layer: keras.Layer) -> dict[str, Any]:
    """Return a layer's input shapes, and the same for the block-sparse layers that it holds."""
    shapes = layer.get_build_config()
    if isinstance(layer, BlockSparseLayer):
        return {"shapes": shapes, "layer": keras.saving.serialize_keras_object(layer)}
    replaced = {
        key: _describe(sublayer)
        for key, sublayer in sublayers(layer).items()
        if any(isinstance(inner, BlockSparseLayer) for inner in layers_within(sublayer))
    }
    return {"shapes": shapes, "replaced": replaced}


def _restore(layer: keras.Layer, description: dict[str, Any]) -> None:
    """Change a layer that has just been made from its config so that it fits `description`."""
    if "layer" in description:
        if not isinstance(layer, BlockSparseLayer):
            sparse = keras.saving.deserialize_keras_object(description["layer"])
            sparse.build_from_config(description["shapes"])
            overwrite(layer, sparse)
        return
    # Some sublayers exist only after `build`, and Keras would call that only after `from_config`.
    if not (layer.built or type(layer).build is keras.Layer.build):
        layer.build_from_config(description["shapes"])
    object.__setattr__(layer, "__class__", converted_class(layer.__class__))
    held = sublayers(layer)
    for key, inner in description["replaced"].items():
        if key not in held:
            raise PrunerError(
                f"layer {layer.name!r} was saved with a block-sparse layer under {key!r}, but its "
                "constructor and its `build` make no layer there"
            )
        _restore(held[key], inner)
