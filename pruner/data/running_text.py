"""Cuts running text into windows of tokens, for a causal language model."""

import math
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from pruner.data.batches import Batch, evenly_spaced
from pruner.data.request import MASK, TOKENS, ReadRequest
from pruner.data.samples import Samples
from pruner.data.text import LANGUAGE_MODEL_LENGTH, max_tokens
from pruner.data.token_batches import token_samples

_WINDOWS = 64
_MIN_SECTION_CHARACTERS = 2**15
_MIN_ENCODED_CHARACTERS = 2**22
_CHARACTERS_PER_WANTED_TOKEN = 16  # Several times what a token usually spans.
_CONTEXT_CHARACTERS = 64
_UP_TO_LAST_WORD_END = re.compile(r".*\w(?= )", re.DOTALL)


def window_samples(read_text: Callable[[int], Iterable[str]], request: ReadRequest) -> Samples:
    """Cut the text into consecutive windows, and take evenly spaced ones.

    `read_text(size)` yields the whole text in parts of at most `size` characters. It is encoded
    section by section, and of a long text only evenly spaced sections are encoded at all. Each
    window starts with the special tokens that the tokenizer puts at the start of a text.
    """
    tokenizer = request.model.input_spec.tokenizer
    if tokenizer is None:
        raise request.lacks("text", "tokenizer")
    length, wanted = max_tokens(request) or LANGUAGE_MODEL_LENGTH, request.limit or _WINDOWS
    start = _start_tokens(tokenizer)
    room = max(length - len(start), 1)

    size = max(_MIN_SECTION_CHARACTERS, _CHARACTERS_PER_WANTED_TOKEN * length)
    enough = max(_MIN_ENCODED_CHARACTERS, _CHARACTERS_PER_WANTED_TOKEN * length * wanted)
    count = sum(1 for _ in _sections(read_text(size), size))
    chosen = set(evenly_spaced(count, math.ceil(enough / size)).tolist())

    windows: list[list[int]] = []
    tokens: list[int] = []
    context, has_words = "", False
    for index, section in enumerate(_sections(read_text(size), size)):
        if index not in chosen:
            tokens, context = [], ""  # No window spans a gap.
            continue
        # After the end of the previous section, the first word is encoded as in the whole text.
        tokens += _encode(tokenizer, context + section)[len(_encode(tokenizer, context)) :]
        context, has_words = section[-_CONTEXT_CHARACTERS:], has_words or not section.isspace()
        whole = len(tokens) // room * room
        windows += [start + tokens[first : first + room] for first in range(0, whole, room)]
        del tokens[:whole]
    windows = windows or [start + tokens]
    if len(windows[0]) < 2 or not has_words:
        raise request.error("is empty, or too short to predict one token from another")
    ids = np.array([windows[index] for index in evenly_spaced(len(windows), wanted)], np.int64)
    return token_samples([Batch({TOKENS: ids, MASK: np.ones_like(ids)})], request)


def _sections(parts: Iterable[str], size: int) -> Iterator[str]:
    """Regroup text into sections of about `size` characters that end with a word, if any does."""
    waiting = ""
    for part in parts:
        waiting += part
        if len(waiting) > size:
            match = _UP_TO_LAST_WORD_END.match(waiting, size // 2)
            end = match.end() if match else len(waiting)
            yield waiting[:end]
            waiting = waiting[end:]
    if waiting:
        yield waiting


def _start_tokens(tokenizer: Any) -> list[int]:
    """Return the special tokens, such as BOS, that the tokenizer puts before any text."""
    with_special_tokens: list[int] = tokenizer("a")[TOKENS]
    plain = _encode(tokenizer, "a")
    return with_special_tokens[: with_special_tokens.index(plain[0])] if plain else []


def _encode(tokenizer: Any, text: str) -> list[int]:
    return list(tokenizer(text, add_special_tokens=False, verbose=False)[TOKENS])
