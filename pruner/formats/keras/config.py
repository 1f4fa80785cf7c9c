"""Looks up the layers of a saved Keras model in its config.

The config is only read as data. Any part of it may be missing, as it is for a subclassed model.
"""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from pruner._internals import KERAS_OPS_MODULE
from pruner.formats.damage import parse_json
from pruner.weights.keras_roles import snake_case

# Attention layers build their projections themselves, so no config lists them.
_ATTENTION = re.compile(r"multi_head_attention|group(ed)?_query_attention")
_PROJECTIONS = {
    "query_dense": {"name": "query", "equation": "abc,cde->abde"},
    "key_dense": {"name": "key", "equation": "abc,cde->abde"},
    "value_dense": {"name": "value", "equation": "abc,cde->abde"},
    "output_dense": {"name": "attention_output", "equation": "abcd,cde->abe"},
}
_RECURRENT = re.compile(r"(simple_rnn|gru|lstm|conv_lstm)(\dd)?")


def parse_config(text: str | bytes, label: object) -> dict[str, Any]:
    return _as_dict(parse_json(text, label))


def uses_ema(config: dict[str, Any]) -> bool | None:
    """Return whether the model's optimizer has `use_ema`, or None if the config does not say."""
    optimizer = SavedLayer.of(_as_dict(config.get("compile_config")).get("optimizer"))
    optimizer = SavedLayer.of(optimizer.config.get("inner_optimizer")) or optimizer
    return optimizer.config.get("use_ema")


@dataclass(frozen=True)
class SavedLayer:
    """A layer's class, in snake case, and its config. It is false if neither is known."""

    class_name: str = ""
    config: dict[str, Any] = field(default_factory=dict)
    build_config: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, serialized: object) -> "SavedLayer":
        entry = _as_dict(serialized)
        class_name = str(entry.get("class_name", "")).rpartition(">")[-1]
        config, build_config = _as_dict(entry.get("config")), _as_dict(entry.get("build_config"))
        return cls(snake_case(class_name), config, build_config)

    def __bool__(self) -> bool:
        return bool(self.class_name)

    @property
    def name(self) -> str:
        return str(self.config.get("name", ""))

    @cached_property
    def listed(self) -> dict[str, "SavedLayer"]:
        """The layers of a model or the cells of a stack, by their HDF5 keys: `dense`, `dense_1`."""
        entries = self.config.get("layers", self.config.get("cells"))
        counts: Counter[str] = Counter()
        listed = {}
        for entry in entries if isinstance(entries, list) else ():
            layer = SavedLayer.of(entry)
            if layer and not str(entry.get("module")).startswith(KERAS_OPS_MODULE):
                count = counts[layer.class_name]
                listed[f"{layer.class_name}_{count}" if count else layer.class_name] = layer
                counts[layer.class_name] += 1
        return listed

    def child(self, keys: Sequence[str]) -> "SavedLayer":
        """Return the sublayer stored under `[attribute]`, or under `[attribute, key in a list]`."""
        attribute = keys[0].lstrip("_")
        if len(keys) > 1:
            listed = self.listed.get(keys[-1]) if attribute in ("layers", "cells") else None
            return listed or SavedLayer(re.sub(r"_\d+$", "", keys[-1]))
        if _ATTENTION.fullmatch(self.class_name) and attribute in _PROJECTIONS:
            return SavedLayer("einsum_dense", _PROJECTIONS[attribute])
        if attribute == "cell" and (recurrent := _RECURRENT.fullmatch(self.class_name)):
            return SavedLayer(f"{recurrent[1]}_cell", {"name": f"{recurrent[1]}_cell"})
        if self.class_name == "bidirectional" and attribute.endswith("ward_layer"):
            return self._direction(attribute.removesuffix("layer"))
        return SavedLayer.of(self.config.get(attribute))

    def descendants(self) -> Iterator[tuple[list[str], "SavedLayer"]]:
        """Yield each sublayer at any depth with the names that lead to it, the nearest first."""
        attributes = ("layer", "forward_layer", "backward_layer", "cell", *_PROJECTIONS)
        children = [*self.listed.values(), *filter(None, (self.child([a]) for a in attributes))]
        yield from (([child.name], child) for child in children)
        for child in children:
            yield from (([child.name, *path], layer) for path, layer in child.descendants())

    def _direction(self, prefix: str) -> "SavedLayer":
        """Return the `forward_` or `backward_` layer of a Bidirectional, with its Keras name."""
        layer = SavedLayer.of(self.config.get(f"{prefix}layer") or self.config.get("layer"))
        if not layer or layer.name.startswith(prefix):
            return layer
        return SavedLayer(layer.class_name, {**layer.config, "name": prefix + layer.name})


def _as_dict(value: object) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}
