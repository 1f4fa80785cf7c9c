"""Finds the layers of a checkpoint that hold codes and scales in place of weights."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

from pruner.weights.tensors import FLOAT_TYPES, TensorInfo

# A name is a layer and a part of it, joined by a dot or a slash. bitsandbytes, quanto and Flax keep
# a weight's state beneath the weight's name, as in `proj.weight.absmax` and `proj/kernel/scale`.
_MODULE = re.compile(r"(.*?)[./]((?:weight|kernel)[./](?!original).*|[^./]*)")
_STATE = re.compile(r"\.(weight\.(\w*absmax|\w*quant_map|quant_state\..*)|SCB|weight_scale\w*)$")
_SCALE = re.compile(
    r"[./_](scales?|scale_inv|absmax|min|max|lut|zeros?)([./_](weight|value))?(:0)?$"
)


def mark_quantised(tensors: Mapping[str, TensorInfo], declared: bool) -> dict[str, TensorInfo]:
    """Return every tensor of each quantised layer, except its bias, with the role "quantised".

    `declared` says that the model's config describes it as quantised.
    """
    modules = defaultdict(list)
    for name, info in tensors.items():
        if match := _MODULE.fullmatch(name):
            modules[match[1]].append(info)
    found = [info for parts in modules.values() if _is_quantised(parts, declared) for info in parts]
    # Wherever a scale is kept, its name begins as that of its codes, as in `w1` and `w1_scale`.
    # A matrix of int32 with no scale in its own layer more likely holds indices.
    codes = (name for name, info in tensors.items() if _holds_codes(info) and info.dtype != "int32")
    stems = {name[: end.start()] for name in codes for end in re.finditer(r"[./_:]|$", name)}
    for name, info in tensors.items():
        if (scale := _SCALE.search(name)) and name[: scale.start()] in stems:
            found.append(info)
    return {
        info.name: replace(info, role="quantised", layout=None)
        for info in found
        if info.role != "optimizer" and not info.name.endswith(("bias", "bias:0"))
    }


def _is_quantised(parts: Sequence[TensorInfo], declared: bool) -> bool:
    if any(info.role == "quantised" or _STATE.search(info.name) for info in parts):
        return True
    # bitsandbytes packs a layer into one column, which it may store under a float type.
    if declared and any(info.role == "kernel" and info.shape[1:] == (1,) for info in parts):
        return True
    has_scales = declared or any(_SCALE.search(info.name) for info in parts)
    return has_scales and any(map(_holds_codes, parts))


def _holds_codes(info: TensorInfo) -> bool:
    return info.is_matrix and info.dtype not in (*FLOAT_TYPES, "int64", "bool")
