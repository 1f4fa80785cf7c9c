"""Finds the sublayers of any Keras layer, and copies a model with some of them replaced."""

from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from operator import is_
from types import CellType, FunctionType, MethodType
from typing import Any

import keras

from pruner.inference.block_sparse._internals import attributes_of, fill_copy
from pruner.models.keras._internals import layers_within


def sublayers(layer: keras.Layer) -> dict[str, keras.Layer]:
    """Return the layers that `layer` holds directly, by where it holds them, such as `blocks/0`.

    Unlike layers' names, which Keras numbers as it goes, these keys are the same after loading.
    """
    held = attributes_of(layer)
    if isinstance(layer, keras.Sequential | keras.Function):
        held = {"layers": layer.layers, **held}
    return {"/".join(keys): sublayer for keys, sublayer in _layers_in(held)}


def named_layers(model: keras.Layer) -> dict[str, keras.Layer]:
    """Return every layer inside `model` once, by a name such as `encoder/attention/query`."""
    found: dict[str, keras.Layer] = {}
    seen = {id(model)}

    def visit(parent: keras.Layer, prefix: str) -> None:
        for layer in sublayers(parent).values():
            if id(layer) not in seen:
                seen.add(id(layer))
                name, number = prefix + layer.name, 0
                while name in found:  # Keras lets a custom layer's sublayers share a name.
                    number += 1
                    name = f"{prefix}{layer.name}_{number}"
                found[name] = layer
                visit(layer, f"{name}/")

    visit(model, "")
    return found


def copy_with(
    model: keras.Layer,
    replacements: Mapping[int, keras.Layer],
    class_for: Callable[[type], type],
) -> keras.Layer:
    """Return a copy of `model` in which each layer whose `id` is in `replacements` is replaced.

    The layers that hold a replaced one are copied attribute by attribute, into an instance of
    `class_for(their class)`, so they need no `get_config`. All other layers, and all variables,
    are shared with `model`.
    """
    results = dict(replacements)

    def copy(old: keras.Layer) -> keras.Layer:
        kind: Any = class_for(type(old))
        results[id(old)] = new = kind.__new__(kind)
        fill_copy(new, old, substitute)
        return new

    def substitute(value: Any) -> Any:
        if not isinstance(value, keras.Layer):
            return _map_contents(substitute, value)
        if id(value) in results:
            return results[id(value)]
        holds_one = any(id(layer) in replacements for layer in layers_within(value))
        return copy(value) if holds_one else value

    return copy(model)


def _layers_in(value: Any, keys: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Any]]:
    if isinstance(value, keras.Layer):
        yield keys, value
    elif isinstance(value, dict | list | tuple):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _layers_in(item, (*keys, str(key)))


def _map_contents(function: Callable[[Any], Any], value: Any) -> Any:
    """Apply `function` to the layers that a container, a method or a closure refers to."""
    if isinstance(value, MethodType) and isinstance(value.__self__, keras.Layer):
        return MethodType(value.__func__, function(value.__self__))
    if isinstance(value, FunctionType) and value.__closure__:
        cells = tuple(_map_cell(function, cell) for cell in value.__closure__)
        new = FunctionType(value.__code__, value.__globals__, None, value.__defaults__, cells)
        new.__kwdefaults__ = value.__kwdefaults__
        return value if all(map(is_, cells, value.__closure__)) else new
    if not isinstance(value, dict | list | tuple):
        return value
    old_items = list(value.values() if isinstance(value, dict) else value)
    items = [function(item) for item in old_items]
    if all(map(is_, items, old_items)):
        return value
    if isinstance(value, dict):
        kind = OrderedDict if isinstance(value, OrderedDict) else dict
        return kind(zip(value, items, strict=True))
    if isinstance(value, list):
        return items
    return type(value)(*items) if hasattr(value, "_fields") else tuple(items)


def _map_cell(function: Callable[[Any], Any], cell: CellType) -> CellType:
    if cell == CellType() or not isinstance(cell.cell_contents, keras.Layer):  # It may be empty.
        return cell
    layer = function(cell.cell_contents)
    return cell if layer is cell.cell_contents else CellType(layer)
