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
    """What a source knows of a layer."""

    class_name: str = ""
    labels: str = ""
    """The layer's name and the attribute that holds it: hints, when the class says nothing."""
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
    """The family of a built-in class, or None for any other."""
    spelled = snake_case(class_name)
    return next((name for name, regex in _FAMILIES.items() if re.fullmatch(regex, spelled)), None)


def describe_weights(layer: LayerFacts, weights: Sequence[Weight]) -> list[TensorInfo]:
    """Describe a layer's own weights, given in Keras's order, under names local to the layer."""
    if not weights:
        return []
    family = family_of(layer.class_name)
    if family == "attention" and any(len(weight.shape) > 1 for weight in weights):
        family = None  # A popular name for a class of one's own.
    assumed = family in (None, "spectral")  # That wrapper's kernel is the wrapped layer's.
    labels = f"{snake_case(layer.class_name)} {layer.labels}".lower()
    if not layer.class_name:
        family = _family_by_names(labels, weights)
    keeps_names = family is not None or all(_role_by_name(weight.name) for weight in weights)
    family = family or _family_by_shapes(layer, labels, weights)

    described = []
    for weight, name in zip(weights, _weight_names(family, layer.config, weights), strict=True):
        if weight.name and (keeps_names or _is_no_kernel(weight, name)):
            name = weight.name
        role = _role(family, name, weight.shape)
        info = TensorInfo(name, weight.shape, weight.dtype, role, assumed=assumed)
        if role == "kernel" and _ROUTER_HINT.search(labels):
            info = replace(info, role="router", assumed=True)
        elif role in ("kernel", "embedding", "depthwise"):
            info = _with_layout(info, family, layer.config, labels, weights)
        described.append(info)
    return described


def describe_paths(weights: Sequence[Weight], layers: Mapping[str, LayerFacts]) -> list[TensorInfo]:
    """Describe weights named `layer/kernel`, where `layers` has what is known of each `layer`."""
    owners: dict[tuple[str, int], list[int]] = defaultdict(list)
    repeats: Counter[str] = Counter()
    for index, weight in enumerate(weights):
        # A path that comes again belongs to another layer of the same name.
        owners[weight.name.rpartition("/")[0], repeats[weight.name]].append(index)
        repeats[weight.name] += 1

    described = {}
    for (path, _), indices in owners.items():
        facts = layers.get(path, LayerFacts(labels=path.rpartition("/")[-1]))
        own = [weights[i]._replace(name=weights[i].name.rpartition("/")[-1]) for i in indices]
        for index, info in zip(indices, describe_weights(facts, own), strict=True):
            described[index] = replace(info, name=f"{path}/{info.name}".lstrip("/"))
    return [described[index] for index in range(len(weights))]


def with_unique_names(tensors: Mapping[Key, TensorInfo]) -> dict[Key, TensorInfo]:
    """Number the repeats of a name, since Keras lets sublayers share theirs."""
    names = _numbered(info.name for info in tensors.values())
    return {k: replace(i, name=name) for (k, i), name in zip(tensors.items(), names, strict=True)}


def _numbered(names: Iterable[str]) -> list[str]:
    wanted = list(names)
    taken, seen, unique = set(wanted), set(), []
    for name in wanted:
        candidate, count = name, 0
        while name in seen and candidate in taken:
            count += 1
            candidate = f"{name}_{count}"
        seen.add(name)
        taken.add(candidate)
        unique.append(candidate)
    return unique


def _family_by_names(labels: str, weights: Sequence[Weight]) -> str | None:
    """The family whose weights have just these names, where a file stores names but no classes."""
    names = [weight.name for weight in weights]
    if names == ["scale"] and (not weights[0].shape or ATTENTION_HINT.search(labels)):
        return "attention"
    return next((family for family, known in _WEIGHT_NAMES.items() if names == known), None)


def _family_by_shapes(layer: LayerFacts, labels: str, weights: Sequence[Weight]) -> str:
    family = guess_family(labels, [weight.shape for weight in weights])
    is_kernel = weights[0].name == "kernel" or layer.config.keys() & {"kernel_size", "equation"}
    if len(weights) > 1 or is_kernel or "conv" in labels:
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
    """The name at each index. A weight that the family does not explain keeps its number."""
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
    """Quantised layers add state, and only the count tells whether a bias is among it."""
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


def _is_no_kernel(weight: Weight, guessed_name: str) -> bool:
    """Whether a weight that might pass for a kernel has a name of its own that says otherwise.

    Otherwise the guess stands, so that one recipe fits the live layer and its file.
    """
    return ("kernel" in guessed_name or (guessed_name.isdigit() and _is_matrix(weight))) and bool(
        EMBEDDING_HINT.search(weight.name)
        or re.search("bias|gamma|beta|mask|lora|(^|_)(alpha|scale)$", weight.name)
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
    info: TensorInfo, family: str, config: Mapping[str, Any], labels: str, weights: Sequence[Weight]
) -> TensorInfo:
    rank = len(info.shape)
    if family != "einsum":
        layout = "s" * (rank - 2) + ("oi" if family == "transposed" else "io")
        return replace(info, layout=layout)
    layout = _einsum_layout(str(config.get("equation", "")))
    if len(layout) != rank:
        return replace(info, layout=_guess_einsum_layout(info.shape, labels, weights), assumed=True)
    if "i" in layout and "o" in layout:
        return replace(info, layout=layout)
    return replace(info, role="other")  # An elementwise scale or an outer product.


def _einsum_layout(equation: str) -> str:
    """Summed axes are inputs and new ones outputs; one that passes through is a position."""
    match = re.fullmatch(r"(.*),(.*)->(.*)", equation.replace(" ", ""))
    if match is None:
        return ""
    inputs, kernel, outputs = match.groups()
    return "".join(
        "o" if axis not in inputs else "s" if axis in outputs else "i" for axis in kernel
    )


def _guess_einsum_layout(shape: tuple[int, ...], labels: str, weights: Sequence[Weight]) -> str:
    rank = len(shape)
    bias = weights[-1].shape if len(weights) == 2 else ()
    if 0 < len(bias) < rank and shape[-len(bias) :] == bias:
        return "i" * (rank - len(bias)) + "o" * len(bias)
    if rank == 2:
        return "oi" if bias == shape[:1] else "io"
    if "output" in labels:
        return "i" * (rank - 1) + "o"
    # A projection into heads: the model's width is longer than the count of heads.
    return ("oi" if shape[1] > shape[0] else "io") + "o" * (rank - 2)
