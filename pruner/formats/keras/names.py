"""Gives the datasets of a Keras HDF5 file the names and roles of the model's weights.

Keras 3 files number each layer's weights. Legacy files, which Keras 2 wrote, name them.
"""

import itertools
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from pruner.errors import PrunerError
from pruner.formats.keras.config import SavedLayer, parse_config
from pruner.formats.stored_array import StoredArray
from pruner.weights.keras_roles import LayerFacts, Weight, describe_paths, describe_weights
from pruner.weights.name_roles import guess_tensor
from pruner.weights.tensors import TensorInfo

Arrays = Mapping[str, StoredArray]
Attributes = Mapping[str, Mapping[str, Any]]
Keys = tuple[str, ...]


def is_legacy(attributes: Attributes) -> bool:
    roots = (attributes.get(root, {}) for root in ("", "model_weights"))
    return any("layer_names" in root or "layer_names0" in root for root in roots)


def describe_numbered(
    arrays: Arrays, attributes: Attributes, model: SavedLayer
) -> dict[str, TensorInfo]:
    """Describe Keras 3 datasets, whose keys look like `layers/dense_1/vars/0`."""
    stored_names = {
        _split(key)[:-1]: as_text(values.get("name", ""))
        for key, values in attributes.items()
        if _split(key)[-1] == "vars"
    }
    owned: dict[Keys, list[StoredArray]] = defaultdict(list)
    for key in sorted(arrays, key=_saving_order):
        if _split(key)[-2:-1] == ("vars",):
            owned[_split(key)[:-2]].append(arrays[key])

    described = {}
    for keys, layer_arrays in owned.items():
        if _is_optimizer(keys, layer_arrays):
            for array in layer_arrays:
                name = "/".join((*keys, _split(array.name)[-1]))
                described[array.name] = TensorInfo(name, array.shape, array.dtype.name, "optimizer")
        else:
            prefix, facts = _find_layer(model, keys, stored_names)
            for array, info in zip(layer_arrays, _describe_layer(facts, layer_arrays), strict=True):
                described[array.name] = replace(info, name=prefix + info.name)
    return _in_model_order(described, model)


def describe_legacy(arrays: Arrays, attributes: Attributes, label: object) -> dict[str, TensorInfo]:
    """Describe legacy datasets, whose keys are a top layer's name and then a variable's path."""
    config = as_text(attributes[""].get("model_config", "{}"))
    model = SavedLayer.of(parse_config(config, f"the model config in {label}"))
    top_layers = {layer.name: layer for layer in model.listed.values()}
    root = "model_weights" if "model_weights" in attributes else ""

    described: dict[str, TensorInfo] = {}
    for top in (*_name_list(attributes[root], "layer_names"), "top_level_model_weights"):
        group = f"{root}/{top}".lstrip("/")
        keys, weights, layers = [], [], {}
        for stored_path in _name_list(attributes.get(group, {}), "weight_names"):
            array = arrays.get(f"{group}/{stored_path}")
            if array is None:
                raise PrunerError(f"{label} lists the weight {stored_path!r} but does not hold it")
            *scopes, leaf = stored_path.removesuffix(":0").split("/")
            if top == "top_level_model_weights":
                path, layer = list[str](), model
            else:
                path, layer = _find_legacy_layer(top, top_layers.get(top, SavedLayer()), scopes)
            layers["/".join(path)] = LayerFacts(layer.class_name, "".join(path[-1:]), layer.config)
            keys.append(array.name)
            weights.append(Weight(array.shape, array.dtype.name, "/".join([*path, leaf])))
        described.update(zip(keys, describe_paths(weights, layers), strict=True))

    for key, array in arrays.items():
        if key.startswith("optimizer_weights/"):
            name = key.removesuffix(":0")
            described[key] = TensorInfo(name, array.shape, array.dtype.name, "optimizer")
    return described


def _find_layer(
    model: SavedLayer, keys: Keys, stored_names: Mapping[Keys, str]
) -> tuple[str, LayerFacts]:
    """Return the name prefix of the layer at `keys`, and what is known of that layer.

    Each HDF5 group on the way that has a `vars` group is a layer.
    """
    prefix, labels, layer, start = "", stored_names.get((), ""), model, 0
    for end in range(1, len(keys) + 1):
        if keys[:end] in stored_names:
            step, start = keys[start:end], end
            layer = layer.child(step)
            name = stored_names[keys[:end]] or layer.name or step[-1].lstrip("_")
            prefix += f"{name}/"
            labels = f"{name} {step[0]}" if len(step) == 1 else name
    return prefix, LayerFacts(layer.class_name, labels, layer.config, layer.build_config)


def _find_legacy_layer(
    top: str, layer: SavedLayer, scopes: list[str]
) -> tuple[list[str], SavedLayer]:
    """Return the names of the layers that lead to a variable, and the last of those layers.

    The variable's `scopes` may start with the model's name, and may omit nested models.
    """
    path = [top]
    if below := re.search(rf"(?:^|/){re.escape(top)}(?:/|$)(.*)", "/".join(scopes)):
        scopes = below[1].split("/") if below[1] else []
    elif layer.class_name not in ("", "functional", "model", "sequential"):
        scopes = scopes[1:]  # The layer was renamed after it was built.
    for scope in scopes:
        found = (entry for entry in layer.descendants() if entry[1].name == scope)
        steps, layer = next(found, ([scope], SavedLayer()))
        path += steps
    return path, layer


def _describe_layer(facts: LayerFacts, layer_arrays: Sequence[StoredArray]) -> list[TensorInfo]:
    leaves = [_split(array.name)[-1] for array in layer_arrays]
    if leaves == [str(index) for index in range(len(layer_arrays))]:
        return describe_weights(
            facts, [Weight(array.shape, array.dtype.name) for array in layer_arrays]
        )
    # The layer has a `save_own_variables` that chooses its own keys.
    return [
        guess_tensor(leaf, a.shape, a.dtype.name)
        for leaf, a in zip(leaves, layer_arrays, strict=True)
    ]


def _is_optimizer(keys: Keys, layer_arrays: Sequence[StoredArray]) -> bool:
    """Recognise an optimizer by its first variables: a step count and a learning rate."""
    scalars = "".join(array.dtype.kind if not array.shape else "-" for array in layer_arrays[:2])
    return scalars == "if" or (scalars.startswith("i") and "opt" in "".join(keys))


def _in_model_order(described: dict[str, TensorInfo], model: SavedLayer) -> dict[str, TensorInfo]:
    position = {layer.name: index for index, layer in enumerate(model.listed.values())}

    def order(item: tuple[str, TensorInfo]) -> int:
        return position.get(item[1].name.partition("/")[0], len(position))

    return dict(sorted(described.items(), key=order))


def _saving_order(key: str) -> str:
    """Sort as Keras saves: private attributes last, and `dense_2` before `dense_10`."""
    return re.sub(r"\d+", lambda number: number[0].zfill(9), f"/{key}".replace("/_", "/~"))


def _split(key: str) -> Keys:
    return tuple(re.split(r"[/\\]", key))  # Keras 2 on Windows joins keys with backslashes.


def _name_list(attributes: Mapping[str, Any], name: str) -> list[str]:
    """Read a list that Keras splits into `name0`, `name1`, ... when it outgrows an attribute."""
    numbered = itertools.takewhile(
        attributes.__contains__, (f"{name}{n}" for n in itertools.count())
    )
    parts = [name] if name in attributes else numbered
    return [as_text(item) for part in parts for item in np.ravel(attributes[part])]


def as_text(value: object) -> str:
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value)
