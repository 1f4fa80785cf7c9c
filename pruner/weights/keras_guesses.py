"""Guesses the kind of a Keras layer from its name and the shapes of its weights.

This is needed for custom classes, and for files that do not record a layer's class. A family is a
set of built-in classes that store the same weights in the same order, such as Conv1D and Conv2D.
"""

import re

EMBEDDING_HINT = re.compile(r"emb(ed|\b|_)|position|(\b|_)(pos|wte|wpe|token)(\b|_)")
ATTENTION_HINT = re.compile(r"\b(additive_)?attention(_\d+)?\b")

# Families that shapes cannot identify: a pattern for the layer's name, and its numbers of weights.
_NAMED_FAMILIES = {
    "prelu": (r"p_?re_?lu(_?\d+)?\b", [1]),
    "rms_norm": (r"rms_?norm(alization)?(_?\d+)?\b", [1]),
    "norm": (r"layer_?norm(alization)?(_?\d+)?\b", [1, 2]),
    "spectrogram": (r"stft_spectrogram", [1, 2]),
    "spectral": (r"spectral_norm(alization)?(_?\d+)?\b", [2]),
}


def guess_family(hints: str, shapes: list[tuple[int, ...]]) -> str:
    """Return the built-in family whose weights have such shapes, or "custom" if none has.

    `hints` holds the layer's class, name and attribute name, in lower case.
    """
    first, last = shapes[0], shapes[-1]
    for family, (pattern, counts) in _NAMED_FAMILIES.items():
        if len(shapes) in counts and re.search(pattern, hints):
            return family
    if shapes[1:] == [first, ()]:
        return "statistics"
    if len(first) < 2:
        if set(shapes[1:]) <= {()} and len(shapes) < 3 and ATTENTION_HINT.search(hints):
            return "attention"
        if len(set(shapes)) > 1 or not first:
            return "custom"
        if len(shapes) in (3, 4):
            return "batch_norm"
        if "rms" in hints:
            return "rms_norm"
        return "norm" if len(shapes) == 2 or "norm" in hints else "custom"

    if len(shapes) in (2, 3) and len(shapes[1]) == len(first):
        second = shapes[1]
        is_token = set(first[:-1]) == {1}
        if (
            len(first) > 2
            and not is_token
            and second[:-1] == (*[1] * (len(first) - 2), first[-2] * first[-1])
        ):
            return "separable"
        if "cell" in hints and second[-1] == first[-1]:
            return "recurrent"
    if all(len(shape) == 2 for shape in shapes) and EMBEDDING_HINT.search(hints):
        return "embedding"
    if len(shapes) > 2 or (len(shapes) == 2 and len(last) >= len(first)):
        return "custom"
    if len(first) == 2:
        return "dense"

    bias = last if len(shapes) == 2 else None
    if bias is None and len(first) == 3 and first[0] == 1 and EMBEDDING_HINT.search(hints):
        return "embedding"
    if "depthwise" in hints or (first[-1] == 1 and bias != (1,)):
        return "depthwise"
    if re.search("transpose|deconv", hints) or bias == (first[-2],) != (first[-1],):
        return "transposed"
    if bias is not None and len(bias) > 1:
        return "einsum"
    is_projection = re.search("dense|query|key|value|attention", hints) and "conv" not in hints
    return "einsum" if is_projection else "conv"


def is_table_of_positions(shape: tuple[int, ...], input_shape: object) -> bool:
    """Return whether a matrix looks like position embeddings for a sequence input.

    Its rows are then as wide as the input's features, and its height rules out a product with them.
    """
    if not isinstance(input_shape, list | tuple) or len(input_shape) < 3:
        return False
    return bool(shape[1] == input_shape[-1] != shape[0])


def has_batch_axis(shape: tuple[int, ...]) -> bool:
    """Return whether a weight is shaped to broadcast over a batch, unlike a 1×1 kernel."""
    return len(shape) > 2 and shape[0] == 1 and (len(shape) == 3 or shape[1] > 1)
