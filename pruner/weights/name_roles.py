"""Guesses roles and layouts for files that record neither, such as safetensors and `.npz`."""

import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any, Protocol

import numpy as np

from pruner.errors import PrunerError
from pruner.weights import model_config, neighbours
from pruner.weights.known_names import NAME_RULES, TORCH_KERNEL, NameRule
from pruner.weights.quantised import mark_quantised
from pruner.weights.reparametrised import effective_name, mark_normalised
from pruner.weights.tensors import FLOAT_TYPES, TensorInfo

_LONGEST_NAME = 1000  # Some patterns take quadratic time.


class NamedArray(Protocol):
    @property
    def name(self) -> str: ...
    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def dtype(self) -> np.dtype[Any]: ...


def guess_tensors(
    arrays: Iterable[NamedArray], config: Mapping[str, Any] | None = None
) -> list[TensorInfo]:
    """Describe every tensor of a checkpoint. `config` is the `config.json` beside it, if any.

    The first guess comes from a tensor's name. The other tensors may overrule that, and the config
    may overrule both.
    """
    config = config or {}
    model_types = model_config.model_types(config)
    tensors = {a.name: guess_tensor(a.name, a.shape, a.dtype.name, model_types) for a in arrays}
    tensors |= neighbours.corrections(tensors)
    tensors |= mark_normalised(tensors)
    tensors |= mark_quantised(tensors, declared=model_config.is_quantised(config))
    tensors |= model_config.tied_copies(tensors, config)
    return list(tensors.values())


def guess_tensor(
    name: str, shape: tuple[int, ...], dtype: str, model_types: Collection[str] = ()
) -> TensorInfo:
    """Describe one tensor by the first of `NAME_RULES` that fits it."""
    if len(name) > _LONGEST_NAME:
        raise PrunerError(f"the name {name[:60]!r}... is over {_LONGEST_NAME:,} characters long")
    plain = effective_name(name.lower().removesuffix(":0"))
    rule = next(row for row in NAME_RULES if _fits(row, plain, shape, model_types))
    if rule.role == "kernel" and dtype not in FLOAT_TYPES and not re.search(TORCH_KERNEL, plain):
        return TensorInfo(name, shape, dtype, "other", assumed=True)  # Labels or indices.
    return TensorInfo(name, shape, dtype, rule.role, _layout(rule, shape), assumed=True)


def _fits(rule: NameRule, name: str, shape: tuple[int, ...], model_types: Collection[str]) -> bool:
    layout = _layout(rule, shape)
    return bool(
        (layout is None or len(layout) == len(shape))
        and rule.fits(shape)
        and (not rule.models or any(re.match(rule.models, kind) for kind in model_types))
        and re.search(rule.name, name)
    )


def _layout(rule: NameRule, shape: tuple[int, ...]) -> str | None:
    return rule.layout and rule.layout.replace("*", "s" * (len(shape) - 2))
