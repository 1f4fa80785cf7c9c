"""Roles and layouts for files that record neither, from names, shapes and `config.json`."""

import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any, Protocol

import numpy as np

from pruner.errors import PrunerError
from pruner.weights import model_config, neighbours
from pruner.weights.known_names import KNOWN_NAMES, TORCH_KERNEL, Known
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
    """Describe a whole checkpoint, where `config` is the `config.json` beside it, if any.

    Each step overrules the one before: a tensor's own name, its neighbours, and the config.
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
    """Describe a tensor by the first row of the table that fits it."""
    if len(name) > _LONGEST_NAME:
        raise PrunerError(f"the name {name[:60]!r}... is over {_LONGEST_NAME:,} characters long")
    plain = effective_name(name.lower().removesuffix(":0"))
    known = next(row for row in KNOWN_NAMES if _fits(row, plain, shape, model_types))
    if known.role == "kernel" and dtype not in FLOAT_TYPES and not re.search(TORCH_KERNEL, plain):
        return TensorInfo(name, shape, dtype, "other", assumed=True)  # Labels or indices.
    return TensorInfo(name, shape, dtype, known.role, _layout(known, shape), assumed=True)


def _fits(known: Known, name: str, shape: tuple[int, ...], model_types: Collection[str]) -> bool:
    layout = _layout(known, shape)
    return bool(
        (layout is None or len(layout) == len(shape))
        and known.fits(shape)
        and (not known.models or any(re.match(known.models, kind) for kind in model_types))
        and re.search(known.name, name)
    )


def _layout(known: Known, shape: tuple[int, ...]) -> str | None:
    return known.layout and known.layout.replace("*", "s" * (len(shape) - 2))
