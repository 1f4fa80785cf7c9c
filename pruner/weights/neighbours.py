"""Corrects name-based guesses by looking at the other tensors of a PyTorch checkpoint."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace

from pruner.weights.reparametrised import effective_name
from pruner.weights.tensors import TensorInfo

Tensors = Mapping[str, TensorInfo]

_GPT2_LINEAR = re.compile(
    r"(?P<block>.*?)(?P<layer>(attn|crossattention)\.(c_attn|q_attn|c_proj)|mlp\.(c_fc|c_proj))"
    r"\.weight"
)
_BESIDE_EXPERTS = re.compile(r"(.*?)\w*experts?\.")


def corrections(tensors: Tensors) -> dict[str, TensorInfo]:
    """Return new descriptions for the misread tensors. A later check overrules an earlier one."""
    steps = (_bare_parameters, _gates_without_experts, _gpt2_blocks, _expert_pairs, _biased_layers)
    return {info.name: info for step in steps for info in step(tensors)}


def _bare_parameters(tensors: Tensors) -> Iterator[TensorInfo]:
    """Reclassify top-level parameters, such as `query_tokens`, which are not kernels."""
    if sum(name.endswith((".weight", ".bias")) for name in tensors) > len(tensors) / 2:
        for name, info in tensors.items():
            if info.role == "kernel" and not re.search(r"[./]|weight|kernel|projection", name):
                yield replace(info, role="other", layout=None)


def _gates_without_experts(tensors: Tensors) -> Iterator[TensorInfo]:
    """Reclassify a supposed router as the kernel of a gated unit.

    That applies to a `gate` with no experts beside it and at least as many outputs as inputs.
    """
    mixtures = {match[1] for name in tensors if (match := _BESIDE_EXPERTS.match(name))}
    for name, info in tensors.items():
        parent = name.removesuffix("gate.weight")
        if info.role != "router" or parent == name or re.search("moe|router", parent):
            continue
        if len(info.shape) > 2 or (parent not in mixtures and info.shape[0] >= info.shape[1]):
            yield replace(info, role="kernel", layout="oi".ljust(len(info.shape), "s"))


def _gpt2_blocks(tensors: Tensors) -> Iterator[TensorInfo]:
    """Give the `io` layout to GPT-2's kernels.

    GPT-Neo, StarCoder and CLIP use the same names for `oi` kernels, so the shapes decide.
    """
    linears = [
        (match, info)
        for name, info in tensors.items()
        if (match := _GPT2_LINEAR.fullmatch(name)) and info.layout == "oi"
    ]
    blocks = {match["block"] for match, info in linears if _inputs_first(match["layer"], info)}
    return (replace(info, layout="io") for match, info in linears if match["block"] in blocks)


def _inputs_first(layer: str, info: TensorInfo) -> bool:
    first, second = info.shape
    if layer == "mlp.c_proj":
        return first > second
    return layer.endswith(("c_attn", "c_fc")) and first < second


def _expert_pairs(tensors: Tensors) -> Iterator[TensorInfo]:
    """Find whether fused experts are stored as `sio` or as `soi`.

    `gate_up_proj` has twice as many outputs as `down_proj` has inputs, which fits only one order.
    """
    for name, up in tensors.items():
        down = tensors.get(name.replace("gate_up_proj", "down_proj"))
        if down and down is not up and {up.layout, down.layout} <= {"sio", "soi"}:
            if up.shape[1:] == (down.shape[2], 2 * down.shape[1]):
                yield from (replace(info, layout="sio") for info in (up, down))
            elif up.shape[1:] == (2 * down.shape[2], down.shape[1]):
                yield from (replace(info, layout="soi") for info in (up, down))


def _biased_layers(tensors: Tensors) -> Iterator[TensorInfo]:
    """Correct a weight by its bias, which is as long as the outputs. Embeddings have no bias."""
    for name, info in tensors.items():
        module, _, leaf = effective_name(name).rpartition(".")
        bias = tensors.get(f"{module}.bias")
        if not (bias and leaf == "weight" and (info.layout or "").startswith(("io", "oi"))):
            continue
        first, second, *window = info.shape
        if bias.shape == (second,) != (first,) and info.role != "embedding":
            yield replace(info, role="kernel", layout="io" + "s" * len(window))
        elif bias.shape == (first,) and info.role == "embedding":
            yield replace(info, role="kernel", layout="oi")
        elif bias.shape == (first,) != (second,) and info.role == "kernel":
            yield replace(info, layout="oi" + "s" * len(window))
