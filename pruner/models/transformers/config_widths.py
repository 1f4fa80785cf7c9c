"""Finds the config values that set a width, such as the number of neurons or heads in a layer.

Each value is changed, and the model is built without weights. A tensor axis *follows* the value if
its size changes in the same proportion.
"""

import math
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any

import torch

from pruner.models.transformers.library import calling_transformers
from pruner.models.transformers.network import Attribute, ModuleSpec, integer_attributes

Axis = tuple[str, int]
"""The path of a tensor in the module, and one of its axes."""

HEAD_COUNT = re.compile(r"heads|n_head$")
# These never state an inner width, and trying each would mean building the model once more.
_NO_WIDTH = re.compile(r"_id$|layers?$|blocks$|vocab_size|position|labels|^(hidden_size|d_model)$")
_ADAPTER_WIDTH = "adapter_attn_dim"  # It must stay, or the other languages' files would not fit.
_RATIO = re.compile(r"ratios?$")
_RATIO_STEPS = 4  # for each whole of a ratio that may be a fraction; quarters are exact in floats
_UNSET_TRIAL = 7  # for a value of None, which stands for a default that the model works out


@dataclass(frozen=True)
class WidthSetting:
    """Config values that change in proportion to one width."""

    values: Mapping[str, Any]
    """The values in the unpruned model, by key. A dotted key refers to a nested config.

    Each is a number, or a list with a whole ratio for each stage of the model.
    """
    pinned: Mapping[str, int] = field(default_factory=dict)
    """Values such as `head_dim` that must be written out, or the model would derive new ones."""

    @property
    def name(self) -> str:
        return " and ".join(self.values)

    @property
    def steps(self) -> int:
        """The number of equal parts into which the config can divide the width."""
        least = min(math.gcd(*v) if isinstance(v, list) else v for v in self.values.values())
        return least if isinstance(least, int) else int(least * _RATIO_STEPS)

    @property
    def is_ratio(self) -> bool:
        return bool(_RATIO.search(self.name))

    @property
    def counts_heads(self) -> bool:
        return bool(HEAD_COUNT.search(self.name))

    def changes(self, share: Fraction) -> dict[str, Any]:
        """Return the config values that keep the fraction `share` of the width."""

        def scaled(x: Any) -> Any:
            return list(map(scaled, x)) if isinstance(x, list) else type(x)(Fraction(x) * share)

        return {**{key: scaled(value) for key, value in self.values.items()}, **self.pinned}


class ConfigProbe:
    """Builds the model without weights, with changed config values, to see which shapes change."""

    def __init__(self, spec: ModuleSpec) -> None:
        self._spec = spec
        self.shapes = self._shapes({}) or {}

    def candidates(self) -> list[WidthSetting]:
        """Return the config values that may set a width, in the order in which to try them.

        First come pairs of a query and a key-value head count, as in grouped-query attention, then
        single head counts, and then all other values.
        """
        with calling_transformers("the config cannot be read"):
            found = list(self._settings_in(self._spec.config(), self._spec.settings, ""))
        heads = [setting for setting in found if setting.counts_heads]
        pairs = [
            WidthSetting({**more.values, **fewer.values}, more.pinned)
            for more in heads
            for fewer in heads
            if more is not fewer and _is_key_value_count(fewer, more)
        ]
        return [*pairs, *heads, *(setting for setting in found if not setting.counts_heads)]

    def following_axes(self, setting: WidthSetting, steps: int) -> list[Axis] | None:
        """Return the axes that change if the setting is lowered to `steps` of its `setting.steps`.

        Return None if the model cannot be built, or if any axis changes in another proportion.
        """
        share = Fraction(steps, setting.steps)
        ratios = self._ratios(setting.changes(share))
        return None if ratios is None or set(ratios.values()) - {share} else list(ratios)

    def following_attributes(self, setting: WidthSetting, steps: int) -> list[Attribute]:
        """Return the submodules' integer attributes that change in proportion to the setting.

        `steps` is as for `following_axes`.
        """
        share = Fraction(steps, setting.steps)
        before = integer_attributes(self._spec.build_empty())
        after = integer_attributes(self._spec.changed(setting.changes(share)).build_empty())
        return [key for key, value in before.items() if value and after.get(key) == value * share]

    def _settings_in(self, config: Any, stated: Any, prefix: str) -> Iterator[WidthSetting]:
        for key, value in config.to_dict().items():
            if key in config.sub_configs and isinstance(stated.get(key), dict):
                yield from self._settings_in(getattr(config, key), stated[key], f"{prefix}{key}.")
            elif not (_NO_WIDTH.search(key) or key.startswith("_") or key == _ADAPTER_WIDTH):
                value = self._default_of(prefix + key) if value is None else value
                value = list(value) if isinstance(value, tuple) else value
                if _can_be_lowered(key, value):
                    pinned = _head_size(config, stated) if HEAD_COUNT.search(key) else {}
                    yield WidthSetting(
                        {prefix + key: value}, {prefix + k: v for k, v in pinned.items()}
                    )

    def _default_of(self, key: str) -> int | None:
        """Return the width that the model works out for a value of None, if it is a width."""
        ratios = set((self._ratios({key: _UNSET_TRIAL}) or {}).values())
        return int(_UNSET_TRIAL / ratios.pop()) if len(ratios) == 1 else None

    def _ratios(self, changes: Mapping[str, float]) -> dict[Axis, Fraction] | None:
        shapes = self._shapes(changes)
        if shapes is None or _ranks(shapes) != _ranks(self.shapes):
            return None
        return {
            (path, axis): Fraction(new, old)
            for path, shape in self.shapes.items()
            for axis, (old, new) in enumerate(zip(shape, shapes[path], strict=True))
            if old and new != old
        }

    def _shapes(self, changes: Mapping[str, float]) -> dict[str, torch.Size] | None:
        module = self._spec.changed(changes).build_empty()
        return None if module is None else {p: x.shape for p, x in module.state_dict().items()}


def _can_be_lowered(key: str, value: Any) -> bool:
    if _RATIO.search(key) and isinstance(value, list):
        return all(type(ratio) is int for ratio in value) and math.gcd(*value) > 1
    is_ratio = type(value) is float and bool(_RATIO.search(key)) and value % 0.25 == 0
    return (type(value) is int or is_ratio) and value > 1


def _ranks(shapes: Mapping[str, torch.Size]) -> dict[str, int]:
    return {path: len(shape) for path, shape in shapes.items()}


def _is_key_value_count(fewer: WidthSetting, more: WidthSetting) -> bool:
    (parent, _, key), other_parent = fewer.name.rpartition("."), more.name.rpartition(".")[0]
    is_named_so = "key_value" in key or "kv" in key
    return is_named_so and parent == other_parent and more.steps % fewer.steps == 0


def _head_size(config: Any, stated: Mapping[str, Any]) -> dict[str, int]:
    """Many models read `head_dim`, and only without it divide their width among the heads."""
    if stated.get("head_dim") or "head_dim" in config.attribute_map:
        return {}
    with suppress(AttributeError, TypeError):
        size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        return {"head_dim": size}
    return {}
