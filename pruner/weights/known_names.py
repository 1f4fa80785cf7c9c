"""Rules that guess a tensor's role and layout from its name, for the common frameworks.

A layout has a letter for each axis: `i` for inputs, `o` for outputs and `s` for spatial positions.
`benchmarks/roles_survey.py --mistakes` lists what the rules get wrong in transformers.
"""

from collections.abc import Callable
from typing import NamedTuple

from pruner.weights.tensors import Role

Shape = tuple[int, ...]


class NameRule(NamedTuple):
    """Tensors with such a name, and a shape that fits, have this role and layout."""

    name: str
    """A regular expression to search for in the tensor's lower-case name."""
    role: Role
    layout: str | None = None
    """A letter for each axis. `*` stands for an `s` on every axis but two."""
    fits: Callable[[Shape], bool] = lambda shape: True
    models: str = ""
    """If given, one of the config's model types must start with this pattern."""


def _is_vector_or_scalar(shape: Shape) -> bool:
    return len(shape) < 2


def _has_window(shape: Shape) -> bool:
    return len(shape) > 2


def _one_input_per_filter(shape: Shape) -> bool:
    """Return whether this is a depthwise kernel, or that of a first layer on one channel."""
    return _has_window(shape) and shape[1] == 1


def _even_window(shape: Shape) -> bool:
    """Return whether every window size is even, as is usual in transposed convolutions."""
    return _has_window(shape) and shape[1] > 1 and all(size % 2 == 0 for size in shape[2:])


_PART = r"(^|[./])"
_TRANSPOSED = r"(conv\w*transpose|transposed?_?conv|deconv|convtr|conv_?t(\d|_|\.))"
_EMBEDDING = (
    rf"(embed(dings?|der)?|{_PART}emb|_emb|embed_(tokens\w*|positions|in)|_embeddings_\d+"
    rf"|{_PART}(wte|wpe|vte|shared|relative_attention_bias|codebook))"
)
_EXPERTS = r"(experts|moe)\.(\w+_proj|\w*w\d+_weight|\w+\.weight)$"

TORCH_KERNEL = r"^[^/]*(?<![^._])weight(_(ih|hh|hr)\w*)?$"

# The first row that fits wins.
NAME_RULES = (
    # State and vectors
    NameRule(rf"{_PART}(optimizer(_weights)?|opt_state)([./]|$)", "optimizer"),
    NameRule(rf"{_PART}(exp_avg(_sq)?|momentum_buffer)([./]|$)", "optimizer"),
    NameRule(r"/(adam\w*|momentum|rmsprop|adagrad|adadelta|ftrl)(_\d+)?$", "optimizer"),
    NameRule(r"(running|moving)_(mean|var|variance)$|num_batches_tracked$", "buffer"),
    NameRule(r"inv_freq$|(cos|sin)_cached$|(^|[._/])mask$", "buffer"),
    NameRule(r"(^|\.)(attn|attention)\.(masked_)?bias$", "buffer"),
    NameRule(rf"(norm(alization)?|{_PART}(ln|bn))(_?\d+|_[a-z]+)?[./][a-z]+$", "norm"),
    NameRule(rf"{_PART}(gamma|beta)$", "norm"),
    NameRule(rf"{_PART}(\w+_)?(bias(es)?(_\w+)?|b_?\d*)$", "bias"),
    NameRule(r"\.weight$", "norm", fits=_is_vector_or_scalar),
    NameRule(r"", "other", fits=_is_vector_or_scalar),
    # Quantised weights and their scales: GPTQ and AWQ, bitsandbytes, quanto, FP8, MXFP4, HQQ
    NameRule(r"\.(qweight|qzeros|w_q|\w+_proj_(blocks|scales?|scale_inv))$", "quantised"),
    NameRule(
        r"weight_(scale\w*|packed|zero_point|qdata)$|\.weight\._(data|scale|shift)", "quantised"
    ),
    # The same in Keras
    NameRule(r"(kernel|embeddings)_(scale|zero)$|quantized_kernel$", "quantised"),
    # Routers
    NameRule(rf"{_PART}(\w+_)?router(_\w+)?[./]", "router"),
    NameRule(r"(^|\.)(gate(\.wg|\.down_proj)?|shared_expert_gate)\.weight$", "router"),
    NameRule(r"feed_forward\.gate_kernel$", "router"),
    # Fused experts, and other stacks of matrices
    NameRule(_EXPERTS, "kernel", "sio", models="gpt_oss|openai_privacy_filter|llama4"),
    NameRule(r"experts\.fc[12]\.weight$|feed_forward\.(up|down)_proj$", "kernel", "sio"),
    NameRule(r"codebooks_head\.weight$|rg_lru\.\w+_gate_weight$", "kernel", "sio"),
    NameRule(rf"{_EXPERTS}|(in|out)put_linear\.weight$|mamba\.\w+_proj_weight$", "kernel", "soi"),
    # Kernels that are bare parameters, outside any linear layer
    NameRule(r"experts\.mlp\.[wv]1$|sconv\.weight_proj$", "kernel", "oi"),
    NameRule(r"experts\.mlp\.w2$|feed_forward\.shared_(up|down)_proj$", "kernel", "io"),
    NameRule(r"mm_input_projection_weight$|prompts_visual_projection$", "kernel", "io"),
    NameRule(r"rel_attn\.[qkvr]$|attention\.r_kernel$", "kernel", "ioo"),
    NameRule(r"rel_attn\.o$", "kernel", "oii"),
    # Embeddings
    NameRule(r"(unembed|patch_embedding|patch_generator\.\w*embedder)\.weight$", "kernel", "oi"),
    NameRule(
        rf"{_EMBEDDING}(\.\d+)?([./]weights?)?$|embeddings?_table(\.weight)?$", "embedding", "io"
    ),
    NameRule(rf"{_EMBEDDING}(\.\d+)?(/weights?|\.weights)?$|embedding_table$", "embedding"),
    NameRule(r"pos_emb\.weight$", "embedding", fits=lambda shape: len(shape) == 3),
    NameRule(
        r"(embeds_layers?(\.\d+)?|embedder_\d+|\.pe_k|bias_values)\.weight$", "embedding", "io"
    ),
    NameRule(r"embed_(\w+_tokens|char|global|timestep)\.weight$", "embedding", "io"),
    NameRule(
        r"(_tokens?|query_feat|queries_features|reference_points)\.weight$", "embedding", "io"
    ),
    NameRule(r"^transformer\.w\.weight$", "embedding", "io"),
    NameRule(r"^(w|query)\.weight$", "embedding", "io", models="ctrl|eomt|videomt"),
    NameRule(r"audio(_tower)?\.encoder\.weight$|gemma_expert\.lm_head\.weight$", "embedding", "io"),
    NameRule(r"norm\.(scale|shift)\.weight$", "embedding", "io"),
    NameRule(r"(^|\.)objective\.weight$", "other"),
    # PyTorch
    NameRule(TORCH_KERNEL, "depthwise", "oi*", fits=_one_input_per_filter),
    NameRule(rf"{_TRANSPOSED}[^/]*\.weight$", "kernel", "io*", fits=_has_window),
    NameRule(
        r"(up_?s(ampl|cal)|(^|\.)ups\.|conv_up|resize|fpn\d|(decoder|head)\.layers)[^/]*\.weight$",
        "kernel",
        "io*",
        fits=_even_window,
    ),
    NameRule(TORCH_KERNEL, "kernel", "oi*"),
    # Keras, Flax and TensorFlow 1
    NameRule(r"depthwise_(kernel|weights)$", "depthwise", "*io"),
    NameRule(r"(query|key|value)[./]kernel$", "kernel", "ioo"),
    NameRule(r"(attention\w*[./]out(put)?|attention_output)[./]kernel$", "kernel", "iio"),
    NameRule(r"token$|^(?!.*kernel(_\d+)?$)[^/]*\.[^/]*$", "other"),  # Any other parameter.
    NameRule(_TRANSPOSED, "kernel", "*oi", fits=_has_window),
    NameRule(r"", "kernel", "*io"),
)
