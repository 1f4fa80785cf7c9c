"""Recognises weights that are stored for PyTorch's `weight_norm` or `spectral_norm`."""

import re
from collections.abc import Mapping
from dataclasses import replace

from pruner.weights.tensors import TensorInfo

# `weight_norm` stores a direction and a magnitude, and `spectral_norm` a matrix and two vectors.
_STORED_PART = re.compile(
    r"(?P<module>.*\.|)(parametrizations\.)?(?P<weight>\w*weight\w*?)(?P<part>_v|_orig|\.original1)"
)
_MAGNITUDE = {"_v": "_g", ".original1": ".original0"}


def effective_name(name: str) -> str:
    """Return the name without its reparametrisation, such as `conv.weight` for `conv.weight_v`."""
    match = _STORED_PART.fullmatch(name)
    if match is None:
        return name
    return match["module"].removesuffix("parametrizations.") + match["weight"]


def mark_normalised(tensors: Mapping[str, TensorInfo]) -> dict[str, TensorInfo]:
    """Return the tensors that their layer divides by a norm, with `norm_axes` filled in."""
    marked = {}
    for name, info in tensors.items():
        if len(info.shape) < 2 or not (match := _STORED_PART.fullmatch(name)):
            continue
        stem, part = name.removesuffix(match["part"]), match["part"]
        if part not in _MAGNITUDE:
            norms: tuple[int, ...] = ()
        elif magnitude := tensors.get(stem + _MAGNITUDE[part]):
            norms = magnitude.shape
        else:  # It lies in another shard. PyTorch's default is a norm per index of the first axis.
            norms = info.shape[:1]
        separate = {axis for axis, size in enumerate(norms) if size > 1}
        axes = tuple(axis for axis in range(len(info.shape)) if axis not in separate)
        marked[name] = replace(info, norm_axes=axes)
    return marked
