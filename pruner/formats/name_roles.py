"""Roles and layouts guessed from names and shapes, for files that record neither."""

import re

from pruner.tensors import FLOAT_TYPES, Role, TensorInfo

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
        r"|(attn|attention)\.(masked_)?bias$|(^|[._/])mask$|weight_scale\w*$",
    ),
    ("norm", rf"(norm(alization)?|{_PART}(ln|bn))(_?\d+|_[a-z]+)?[./][a-z]+$|{_PART}(gamma|beta)$"),
    ("bias", rf"{_PART}(\w+_)?(bias(es)?(_\w+)?|b_?\d*)$"),
    ("depthwise", r"depthwise_(kernel|weights)$"),
)

_EMBEDDING = re.compile(
    rf"(embed(dings?|der)?|{_PART}emb|_emb|embed_(tokens|positions|in)|_embeddings_\d+"
    rf"|{_PART}(wte|wpe|shared|relative_attention_bias|codebook))(\.\d+)?([./]weights?)?$"
    r"|embedding_table$"
)
_TORCH_KERNEL = re.compile(r"(^|[._])weight(_(ih|hh|hr)\w*|_v|_orig|\.original1)?$")
_OTHER_KERNEL = re.compile(r"kernel(_\d+)?$")
_TRANSPOSED_CONVOLUTION = re.compile(r"conv\w*transpose|transposed?_?conv|deconv")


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
        return "other"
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
    if rank < 2:
        return None
    if role == "embedding" and rank == 2:
        return "io"
    spatial = "s" * (rank - 2)
    transposed = rank > 2 and _TRANSPOSED_CONVOLUTION.search(name)
    if _is_torch(name):
        return ("io" if transposed else "oi") + spatial
    return spatial + ("oi" if transposed else "io")


def _is_torch(name: str) -> bool:
    return "/" not in name and _TORCH_KERNEL.search(name) is not None
