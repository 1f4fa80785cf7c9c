"""Names, roles and layouts of a Keras layer's weights, for files and live models alike.

Keras 3 files number a layer's weights instead of naming them, and often omit its class, so
everything here also works from shapes alone. Nothing here imports Keras.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeVar

from pruner.weights.keras_guesses import (
    ATTENTION_HINT,
    EMBEDDING_HINT,
    guess_family,
    has_batch_axis,
    is_table_of_positions,
)
from pruner.weights.tensors import FLOAT_TYPES, Role, TensorInfo

Key = TypeVar("Key")


class Weight(NamedTuple):
    shape: tuple[int, ...]
    dtype: str
    name: str = ""


@dataclass(frozen=True)
class LayerFacts:
    """What a file or a live model says about a layer. Any of it may be missing."""

    class_name: str = ""
    labels: str = ""
    """The layer's name and the attribute that holds it, used as hints if the class is unknown."""
    config: Mapping[str, Any] = field(default_factory=dict)
    build_config: Mapping[str, Any] = field(default_factory=dict)


# A family is a set of built-in classes that store the same weights in the same order.
_FAMILIES = {
    "dense": r"(ternary_)?dense",
    "einsum": r"einsum_dense",
    "conv": r"conv\dd",
    "transposed": r"conv\dd_transpose",
    "depthwise": r"depthwise_conv\dd",
    "separable": r"separable_conv\dd",
    "recurrent": r"(simple_rnn|gru|lstm|conv_lstm)_cell",
    "embedding": r"(reversible_)?embedding",
    "batch_norm": r"batch_normalization",
    "norm": r"(layer|group)_normalization",
    "rms_norm": r"rms_normalization",
    "statistics": r"normalization",
    "prelu": r"p_re_lu",
    "attention": r"(additive_)?attention",
    "spectrogram": r"stft_spectrogram",
    "spectral": r"spectral_normalization",
}

_WEIGHT_NAMES = {
    "separable": ["depthwise_kernel", "pointwise_kernel", "bias"],
    "recurrent": ["kernel", "recurrent_kernel", "bias"],
    "embedding": ["embeddings", "reverse_embeddings"],
    "batch_norm": ["gamma", "beta", "moving_mean", "moving_variance"],
    "norm": ["gamma", "beta"],
    "rms_norm": ["scale"],
    "statistics": ["mean", "variance", "count"],
    "prelu": ["alpha"],
    "attention": ["scale", "concat_score_weight"],
    "spectrogram": ["real_kernel", "imag_kernel"],
    "spectral": ["kernel", "vector_u"],
    "offsets": [],  # No built-in class: a table that a layer adds to its input.
}

_FLOAT8_STATE = [
    f"{tensor}_{state}"
    for tensor in ("inputs", "kernel", "outputs_grad")
    for state in ("scale", "amax_history")
]

_ROLES: dict[Role, str] = {
    "kernel": r"(recurrent_|pointwise_|quantized_)?kernel(_\d+)?",
    "depthwise": r"depthwise_kernel",
    "embedding": r"(reverse_)?embeddings",
    "bias": r"bias(_\d+)?",
    "norm": r"gamma|beta",
    "buffer": r"(moving_)?(mean|variance)|count|(real|imag)_kernel|vector_u",
}

_ROUTER_HINT = re.compile(r"(\b|_)router(\b|_)|sparse_feedforward_gate")


def snake_case(class_name: str) -> str:
    """Spell a class as Keras does in default layer names and in the keys of its files."""
    words = re.sub(r"(.)([A-Z][a-z]+)", r"\1_\2", re.sub(r"\W+", "", class_name))
    return re.sub(r"([a-z])([A-Z])", r"\1_\2", words).lower()


def family_of(class_name: str) -> str | None:
    """Return the key in `_FAMILIES` of a built-in class, or None for any other class."""
    spelled = snake_case(class_name)
    return next((name for name, regex in _FAMILIES.items() if re.fullmatch(regex, spelled)), None)


def describe_weights(layer: LayerFacts, weights: Sequence[Weight]) -> list[TensorInfo]:
    """Return the name, role and layout of each weight of one layer.

    `weights` are in Keras's order, without those of sublayers. The names have no layer prefix.
    """
    if not weights:
        return []
    family = family_of(layer.class_name)
    if family == "attention" and any(len(weight.shape) > 1 for weight in weights):
        family = None  # Many custom classes are also called Attention.
    assumed = family in (None, "spectral")  # That wrapper's kernel is the wrapped layer's.
    hints = f"{snake_case(layer.class_name)} {layer.labels}".lower()
    if not layer.class_name:
        family = _family_by_names(hints, weights)
    keeps_names = family is not None or all(_role_by_name(weight.name) for weight in weights)
    family = family or _family_by_shapes(layer, hints, weights)

    described = []
    for weight, name in zip(weights, _weight_names(family, layer.config, weights), strict=True):
        if weight.name and (keeps_names or _name_rules_out_kernel(weight, name)):
            name = weight.name
        role = _role(family, name, weight.shape)
        info = TensorInfo(name, weight.shape, weight.dtype, role, assumed=assumed)
        if role == "kernel" and _ROUTER_HINT.search(hints):
            info = replace(info, role="router", assumed=True)
        elif role in ("kernel", "embedding", "depthwise"):
            info = _with_layout(info, family, layer.config, hints, weights)
        described.append(info)
    return described


def describe_paths(weights: Sequence[Weight], layers: Mapping[str, LayerFacts]) -> list[TensorInfo]:
    """Describe weights with names like `layer/kernel`. `layers` is keyed by the `layer` part."""
    owners: dict[tuple[str, int], list[int]] = defaultdict(list)
    repeats: Counter[str] = Counter()
    for index, weight in enumerate(weights):
        # A path that comes again belongs to another layer of the same name.
        owners[weight.name.rpartition("/")[0], repeats[weight.name]].append(index)
        repeats[weight.name] += 1

    described = {}
    for (path, _), indices in owners.items():
        facts = layers.get(path, LayerFacts(labels=path.rpartition("/")[-1]))
        local = [weights[i]._replace(name=weights[i].name.rpartition("/")[-1]) for i in indices]
        for index, info in zip(indices, describe_weights(facts, local), strict=True):
            described[index] = replace(info, name=f"{path}/{info.name}".lstrip("/"))
    return [described[index] for index in range(len(weights))]


def with_unique_names(tensors: Mapping[Key, TensorInfo]) -> dict[Key, TensorInfo]:
    """Add a number to repeated names, since Keras lets sublayers have the same name."""
    names = _numbered(info.name for info in tensors.values())
    return {k: replace(i, name=name) for (k, i), name in zip(tensors.items(), names, strict=True)}


def _numbered(names: Iterable[str]) -> list[str]:
    wanted = list(names)
    taken, used, unique = set(wanted), set(), []
    for name in wanted:
        candidate, count = name, 0
        while name in used and candidate in taken:
            count += 1
            candidate = f"{name}_{count}"
        used.add(name)
        taken.add(candidate)
        unique.append(candidate)
    return unique


def _family_by_names(hints: str, weights: Sequence[Weight]) -> str | None:
    """Return the family whose weights have exactly these names, for files without classes."""
    names = [weight.name for weight in weights]
    if names == ["scale"] and (not weights[0].shape or ATTENTION_HINT.search(hints)):
        return "attention"
    return next((family for family, known in _WEIGHT_NAMES.items() if names == known), None)


def _family_by_shapes(layer: LayerFacts, hints: str, weights: Sequence[Weight]) -> str:
    family = guess_family(hints, [weight.shape for weight in weights])
    is_kernel = weights[0].name == "kernel" or layer.config.keys() & {"kernel_size", "equation"}
    if len(weights) > 1 or is_kernel or "conv" in hints:
        return family
    shape = weights[0].shape
    if family == "dense" and is_table_of_positions(shape, layer.build_config.get("input_shape")):
        return "offsets"
    # Without a class, it may be a convolution with a 1×n window, or the output of one head.
    may_be_built_in = not layer.class_name and (len(shape) > 3 or family == "einsum")
    if family in ("conv", "einsum") and has_batch_axis(shape) and not may_be_built_in:
        return "offsets"
    return family


def _weight_names(family: str, config: Mapping[str, Any], weights: Sequence[Weight]) -> list[str]:
    """Return the name of each weight. One that the family does not have is named by its index."""
    count = len(weights)
    names = _WEIGHT_NAMES.get(family, ["kernel", "bias"])
    if family == "custom":
        names = _custom_names(weights)
    elif family in ("dense", "einsum"):
        names = _dense_names(weights)
    elif family == "embedding" and weights[0].dtype not in FLOAT_TYPES:
        names = ["embeddings", "embeddings_scale"]
    elif family in ("batch_norm", "norm") and count < len(names):
        # Without a config, assume the usual omission: gamma before a ReLU, beta in a layer norm.
        scale = config.get("scale", family == "norm")
        names = [name for name in names if name != ("beta" if scale else "gamma")][-count:]
    return [names[index] if index < len(names) else str(index) for index in range(count)]


def _dense_names(weights: Sequence[Weight]) -> list[str]:
    """Name a dense layer's weights. If it is quantised, their number shows if it has a bias."""
    count = len(weights)
    if weights[0].dtype == "int8":
        return ["kernel", *["bias"] * (count % 2), "kernel_scale", "zero_point", "g_idx"]
    if count > len(_FLOAT8_STATE):
        return ["kernel", *["bias"] * (count - len(_FLOAT8_STATE) - 1), *_FLOAT8_STATE]
    if count > 1 and weights[1].dtype == "uint8":
        return ["bias", "quantized_kernel", "kernel_scale", "kernel_zero"]
    if weights[0].dtype == "uint8":
        return ["quantized_kernel", "kernel_scale", "kernel_zero"]
    return ["kernel", "bias"]


def _custom_names(weights: Sequence[Weight]) -> list[str]:
    names, outputs = [], None
    for index, weight in enumerate(weights):
        if _is_matrix(weight) and not has_batch_axis(weight.shape):
            names.append("kernel")
            outputs = weight.shape[-1:]
        else:
            names.append("bias" if weight.shape == outputs else str(index))
    return _numbered(names)


def _is_matrix(weight: Weight) -> bool:
    return sum(size > 1 for size in weight.shape) >= 2


def _name_rules_out_kernel(weight: Weight, guessed_name: str) -> bool:
    """Return whether a weight that is shaped like a kernel is named as something else.

    Other custom names are replaced by the guessed one. Files do not store them, and one recipe
    should fit both the live layer and its file.
    """
    return ("kernel" in guessed_name or (guessed_name.isdigit() and _is_matrix(weight))) and bool(
        EMBEDDING_HINT.search(weight.name)
        or re.search("bias|gamma|beta|mask|lora|(^|_)(alpha|scale|states?)$", weight.name)
    )


def _role_by_name(name: str) -> Role | None:
    return next((role for role, regex in _ROLES.items() if re.fullmatch(regex, name)), None)


def _role(family: str, name: str, shape: tuple[int, ...]) -> Role:
    role = _role_by_name(name)
    if role in ("kernel", "depthwise", "embedding") and len(shape) < 2:
        return "other"
    if role == "kernel" and family == "depthwise":
        return "depthwise"
    return role or ("norm" if family == "rms_norm" else "other")


def _with_layout(
    info: TensorInfo, family: str, config: Mapping[str, Any], hints: str, weights: Sequence[Weight]
) -> TensorInfo:
    rank = len(info.shape)
    if family != "einsum":
        layout = "s" * (rank - 2) + ("oi" if family == "transposed" else "io")
        return replace(info, layout=layout)
    layout = _einsum_layout(str(config.get("equation", "")))
    if len(layout) != rank:
        return replace(info, layout=_guess_einsum_layout(info.shape, hints, weights), assumed=True)
    if "i" in layout and "o" in layout:
        return replace(info, layout=layout)
    return replace(info, role="other")  # An elementwise scale or an outer product.


def _einsum_layout(equation: str) -> str:
    """Return the kernel's layout: `i` if an axis is summed, `o` if it is new, and otherwise `s`."""
    match = re.fullmatch(r"(.*),(.*)->(.*)", equation.replace(" ", ""))
    if match is None:
        return ""
    inputs, kernel, outputs = match.groups()
    return "".join(
        "o" if axis not in inputs else "s" if axis in outputs else "i" for axis in kernel
    )


def _guess_einsum_layout(shape: tuple[int, ...], hints: str, weights: Sequence[Weight]) -> str:
    rank = len(shape)
    bias = weights[-1].shape if len(weights) == 2 else ()
    if 0 < len(bias) < rank and shape[-len(bias) :] == bias:
        return "i" * (rank - len(bias)) + "o" * len(bias)
    if rank == 2:
        return "oi" if bias == shape[:1] else "io"
    if "output" in hints:
        return "i" * (rank - 1) + "o"
    # A projection into heads: the model's width is longer than the count of heads.
    return ("oi" if shape[1] > shape[0] else "io") + "o" * (rank - 2)
