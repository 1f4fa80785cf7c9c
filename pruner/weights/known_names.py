"""The table of what names mean in PyTorch, transformers, Keras, Flax and TensorFlow 1.

`benchmarks/roles_survey.py --mistakes` lists what it gets wrong in transformers.
"""

from collections.abc import Callable
from typing import NamedTuple

from pruner.weights.tensors import Role

Shape = tuple[int, ...]


class Known(NamedTuple):
    """Tensors with such a name, and a shape that fits, have this role and layout."""

    name: str
    """A pattern to search for in a name, which is in lower case."""
    role: Role
    layout: str | None = None
    """It must have a letter per axis, where `*` stands for an `s` on each remaining one."""
    fits: Callable[[Shape], bool] = lambda shape: True
    models: str = ""
    """If given, one of the config's model types must start with this pattern."""


def _no_matrix(shape: Shape) -> bool:
    return len(shape) < 2


def _has_window(shape: Shape) -> bool:
    return len(shape) > 2


def _one_input_per_filter(shape: Shape) -> bool:
    """A depthwise kernel, or a first layer on one channel."""
    return _has_window(shape) and shape[1] == 1


def _even_window(shape: Shape) -> bool:
    """A convolution that upsamples has one, so that its strides overlap evenly."""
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
KNOWN_NAMES = (
    # State and vectors
    Known(rf"{_PART}(optimizer(_weights)?|opt_state)([./]|$)", "optimizer"),
    Known(rf"{_PART}(exp_avg(_sq)?|momentum_buffer)([./]|$)", "optimizer"),
    Known(r"/(adam\w*|momentum|rmsprop|adagrad|adadelta|ftrl)(_\d+)?$", "optimizer"),
    Known(r"(running|moving)_(mean|var|variance)$|num_batches_tracked$", "buffer"),
    Known(r"inv_freq$|(cos|sin)_cached$|(^|[._/])mask$", "buffer"),
    Known(r"(^|\.)(attn|attention)\.(masked_)?bias$", "buffer"),
    Known(rf"(norm(alization)?|{_PART}(ln|bn))(_?\d+|_[a-z]+)?[./][a-z]+$", "norm"),
    Known(rf"{_PART}(gamma|beta)$", "norm"),
    Known(rf"{_PART}(\w+_)?(bias(es)?(_\w+)?|b_?\d*)$", "bias"),
    Known(r"\.weight$", "norm", fits=_no_matrix),
    Known(r"", "other", fits=_no_matrix),
    # Quantised weights and their scales: GPTQ and AWQ, bitsandbytes, quanto, FP8, MXFP4, HQQ
    Known(r"\.(qweight|qzeros|w_q|\w+_proj_(blocks|scales?|scale_inv))$", "quantised"),
    Known(r"weight_(scale\w*|packed|zero_point|qdata)$|\.weight\._(data|scale|shift)", "quantised"),
    # Routers
    Known(rf"{_PART}(\w+_)?router(_\w+)?[./]", "router"),
    Known(r"(^|\.)(gate(\.wg|\.down_proj)?|shared_expert_gate)\.weight$", "router"),
    Known(r"feed_forward\.gate_kernel$", "router"),
    # Fused experts, and other stacks of matrices
    Known(_EXPERTS, "kernel", "sio", models="gpt_oss|openai_privacy_filter|llama4"),
    Known(r"experts\.fc[12]\.weight$|feed_forward\.(up|down)_proj$", "kernel", "sio"),
    Known(r"codebooks_head\.weight$|rg_lru\.\w+_gate_weight$", "kernel", "sio"),
    Known(rf"{_EXPERTS}|(in|out)put_linear\.weight$|mamba\.\w+_proj_weight$", "kernel", "soi"),
    # Kernels that a model keeps as parameters of its own
    Known(r"experts\.mlp\.[wv]1$|sconv\.weight_proj$", "kernel", "oi"),
    Known(r"experts\.mlp\.w2$|feed_forward\.shared_(up|down)_proj$", "kernel", "io"),
    Known(r"mm_input_projection_weight$|prompts_visual_projection$", "kernel", "io"),
    Known(r"rel_attn\.[qkvr]$|attention\.r_kernel$", "kernel", "ioo"),
    Known(r"rel_attn\.o$", "kernel", "oii"),
    # Embeddings
    Known(r"(unembed|patch_embedding|patch_generator\.\w*embedder)\.weight$", "kernel", "oi"),
    Known(
        rf"{_EMBEDDING}(\.\d+)?([./]weights?)?$|embeddings?_table(\.weight)?$", "embedding", "io"
    ),
    Known(rf"{_EMBEDDING}(\.\d+)?(/weights?|\.weights)?$|embedding_table$", "embedding"),
    Known(r"pos_emb\.weight$", "embedding", fits=lambda shape: len(shape) == 3),
    Known(r"(embeds_layers?(\.\d+)?|embedder_\d+|\.pe_k|bias_values)\.weight$", "embedding", "io"),
    Known(r"embed_(\w+_tokens|char|global|timestep)\.weight$", "embedding", "io"),
    Known(r"(_tokens?|query_feat|queries_features|reference_points)\.weight$", "embedding", "io"),
    Known(r"^transformer\.w\.weight$", "embedding", "io"),
    Known(r"^(w|query)\.weight$", "embedding", "io", models="ctrl|eomt|videomt"),
    Known(r"audio(_tower)?\.encoder\.weight$|gemma_expert\.lm_head\.weight$", "embedding", "io"),
    Known(r"norm\.(scale|shift)\.weight$", "embedding", "io"),
    Known(r"(^|\.)objective\.weight$", "other"),
    # PyTorch
    Known(TORCH_KERNEL, "depthwise", "oi*", fits=_one_input_per_filter),
    Known(rf"{_TRANSPOSED}[^/]*\.weight$", "kernel", "io*", fits=_has_window),
    Known(
        r"(up_?s(ampl|cal)|(^|\.)ups\.|conv_up|resize|fpn\d|(decoder|head)\.layers)[^/]*\.weight$",
        "kernel",
        "io*",
        fits=_even_window,
    ),
    Known(TORCH_KERNEL, "kernel", "oi*"),
    # Keras, Flax and TensorFlow 1
    Known(r"depthwise_(kernel|weights)$", "depthwise", "*io"),
    Known(r"(query|key|value)[./]kernel$", "kernel", "ioo"),
    Known(r"(attention\w*[./]out(put)?|attention_output)[./]kernel$", "kernel", "iio"),
    Known(r"token$|^(?!.*kernel(_\d+)?$)[^/]*\.[^/]*$", "other"),  # Any other parameter.
    Known(_TRANSPOSED, "kernel", "*oi", fits=_has_window),
    Known(r"", "kernel", "*io"),
)
