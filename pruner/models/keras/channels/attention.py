"""Rules that say how channels pass through Keras attention layers. Whole heads are removed."""

import numpy as np

from pruner.models.keras.channels.dependencies import Axis
from pruner.models.keras.channels.rules import Axes, LayerCall, rule


@rule("MultiHeadAttention")
def multi_head_attention(call: LayerCall) -> Axes:
    heads = call.produces("query/kernel", 1)
    call.counts_in_config(num_heads=heads)
    _attend(call, heads, heads)
    if stated := call.layer.get_config()["output_shape"]:
        features = tuple(
            call.produces("attention_output/kernel", 2 + i) for i in range(len(stated))
        )
        call.counts_in_config(output_shape=features)
        return _output(call, features)
    return _output_like_query(call)


@rule("GroupedQueryAttention")
def grouped_query_attention(call: LayerCall) -> Axes:
    """A unit is a key and value head, with the query heads that share it."""
    shared_heads = call.produces("key/kernel", 1)
    query_heads = np.repeat(shared_heads, call.layer.num_repeats)
    call.counts_in_config(num_key_value_heads=shared_heads, num_query_heads=query_heads)
    _attend(call, query_heads, shared_heads)
    # Keras insists that the query and the value are equally wide.
    call.join(call.argument("query")[-1], call.argument("value")[-1])
    return _output_like_query(call)


def _attend(call: LayerCall, query_heads: Axis, shared_heads: Axis) -> None:
    query, value = call.argument("query"), call.argument("value")
    key = call.argument("key") or value
    for name, source, heads in (
        ("query", query, query_heads),
        ("gate", query, query_heads),
        ("key", key, shared_heads),
        ("value", value, shared_heads),
    ):
        if f"{name}/kernel" in call.weights:
            call.keep_whole(source[:-1], "attends over it")
            call.reads(f"{name}/kernel", 0, source[-1])
            call.produces(f"{name}/kernel", 1, heads)
            call.carries(f"{name}/bias", 0, heads)
    call.reads("attention_output/kernel", 0, query_heads)

    if call.arguments.get("return_attention_scores"):
        call.keep_whole([query_heads], "returns the attention scores of each head")
    if any(len(axis) != 1 for axis in call.argument("attention_mask")[1:-2]):
        call.keep_whole([query_heads], "has an attention mask that may differ between heads")


def _output_like_query(call: LayerCall) -> Axes:
    features = call.argument("query")[-1]
    return _output(call, (call.produces("attention_output/kernel", 2, features),))


def _output(call: LayerCall, features: Axes) -> Axes:
    call.broadcasts("attention_output/bias", features)
    return (*call.fixed_output()[: -len(features)], *features)
