"""Roles and layouts guessed from names and shapes, for files that record neither."""

import dataclasses
import re
from collections.abc import Iterable, Mapping
from typing import Any, Protocol

import numpy as np

from pruner.weights.tensors import FLOAT_TYPES, Role, TensorInfo

_PART = r"(^|[./])"

# The first match wins. Names are in lower case, without TensorFlow's `:0`.
_ROLES_BY_NAME: tuple[tuple[Role, str], ...] = (
    (
        "optimizer",
        rf"{_PART}(optimizer|optimizer_weights|opt_state|exp_avg|exp_avg_sq|momentum_buffer)"
        r"([./]|$)|/(adam\w*|momentum|rmsprop|adagrad|adadelta|ftrl)(_\d+)?$",
    ),
    (
        "buffer",
        r"(running|moving)_(mean|var|variance)$|num_batches_tracked$|inv_freq$|(cos|sin)_cached$"
        r"|(^|\.)(attn|attention)\.(masked_)?bias$|(^|[._/])mask$|weight_scale\w*$",
    ),
    ("norm", rf"(norm(alization)?|{_PART}(ln|bn))(_?\d+|_[a-z]+)?[./][a-z]+$|{_PART}(gamma|beta)$"),
    ("bias", rf"{_PART}(\w+_)?(bias(es)?(_\w+)?|b_?\d*)$"),
    ("depthwise", r"depthwise_(kernel|weights)$"),
)

_EMBEDDING = re.compile(
    rf"(embed(dings?|der)?|{_PART}emb|_emb|embed_(tokens\w*|positions|in)|_embeddings_\d+"
    rf"|{_PART}(wte|wpe|shared|relative_attention_bias|codebook))(\.\d+)?([./]weights?)?$"
    r"|embedding_table$"
)
_TORCH_KERNEL = re.compile(r"(^|[._])weight(_(ih|hh|hr)\w*|_v|_orig|\.original1)?$")
_OTHER_KERNEL = re.compile(r"kernel(_\d+)?$")
_TRANSPOSED_CONVOLUTION = re.compile(r"conv\w*transpose|transposed?_?conv|deconv")
_ATTENTION_INPUT = re.compile(r"(query|key|value)[./]kernel$")
_ATTENTION_OUTPUT = re.compile(r"attention\w*[./]out(put)?[./]kernel$|attention_output[./]kernel$")
_GPT2_LINEAR = re.compile(
    r"(?P<block>.*?)(?P<layer>(attn|crossattention)\.(c_attn|q_attn|c_proj)|mlp\.(c_fc|c_proj))"
    r"\.weight"
)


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
    """Describe a whole checkpoint, where `config` is the `config.json` beside it, if any."""
    tensors = {a.name: guess_tensor(a.name, a.shape, a.dtype.name) for a in arrays}
    gpt2_blocks = {_gpt2_block(tensor) for tensor in tensors.values() if _shows_gpt2(tensor)}
    for name, tensor in tensors.items():
        if tensor.role != "kernel" or not name.endswith(".weight"):
            continue
        bias = tensors.get(name.removesuffix("weight") + "bias")
        first, second, *spatial = tensor.shape
        if (bias and bias.shape == (second,) != (first,)) or _gpt2_block(tensor) in gpt2_blocks:
            tensors[name] = dataclasses.replace(tensor, layout="io" + "s" * len(spatial))
    return list(tensors.values())


def guess_tensor(name: str, shape: tuple[int, ...], dtype: str) -> TensorInfo:
    """Describe a tensor by the naming habits of PyTorch, Keras, Flax and TensorFlow 1."""
    plain = name.lower().removesuffix(":0")
    role = _guess_role(plain, shape, dtype)
    layout = _guess_layout(plain, len(shape), role)
    return TensorInfo(name, shape, dtype, role, layout, assumed=True)


def _guess_role(name: str, shape: tuple[int, ...], dtype: str) -> Role:
    for role, pattern in _ROLES_BY_NAME:
        if re.search(pattern, name):
            return role
    if len(shape) < 2:
        return "norm" if name.endswith(".weight") else "other"
    # A patch "embedding" of rank 4 is a convolution.
    if _EMBEDDING.search(name) and (len(shape) == 2 or not _is_torch(name)):
        return "embedding"
    if _is_torch(name):
        # One input per filter is a depthwise kernel, or a first layer on one channel.
        return "depthwise" if len(shape) > 2 and shape[1] == 1 else "kernel"
    is_free_parameter = "." in name and "/" not in name and not _OTHER_KERNEL.search(name)
    if is_free_parameter or name.endswith("token") or dtype not in FLOAT_TYPES:
        return "other"
    return "kernel"


def _guess_layout(name: str, rank: int, role: Role) -> str | None:
    if role == "embedding" and rank == 2:
        return "io"
    if rank < 2 or role not in ("kernel", "depthwise"):
        return None
    if rank == 3 and _ATTENTION_INPUT.search(name):
        return "ioo"
    if rank == 3 and _ATTENTION_OUTPUT.search(name):
        return "iio"
    spatial = "s" * (rank - 2)
    transposed = rank > 2 and _TRANSPOSED_CONVOLUTION.search(name)
    if _is_torch(name):
        return ("io" if transposed else "oi") + spatial
    return spatial + ("oi" if transposed else "io")


def _is_torch(name: str) -> bool:
    return "/" not in name and _TORCH_KERNEL.search(name) is not None


def _gpt2_block(tensor: TensorInfo) -> str | None:
    match = _GPT2_LINEAR.fullmatch(tensor.name)
    return match["block"] if match else None


def _shows_gpt2(tensor: TensorInfo) -> bool:
    """GPT-Neo, StarCoder and CLIP use GPT-2's names for `oi` kernels, so the shape decides."""
    match = _GPT2_LINEAR.fullmatch(tensor.name)
    if not match or len(tensor.shape) != 2:
        return False
    first, second = tensor.shape
    if match["layer"] == "mlp.c_proj":
        return first > second
    return match["layer"].endswith(("c_attn", "c_fc")) and first < second
