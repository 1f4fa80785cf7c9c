"""Turns texts and chats into a model's input: tokens, or strings for a model that takes those."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import jinja2
import numpy as np
import tensorflow as tf

from pruner.data.batches import Batch, in_batches_of
from pruner.data.request import TOKENS, ReadRequest
from pruner.data.runnable import Inputs
from pruner.data.samples import Samples
from pruner.data.token_batches import token_count, token_samples

LANGUAGE_MODEL_LENGTH = 256
"""The default for the most tokens in a sample of a causal language model."""
_SORTED_AT_ONCE = 4096
_CHARACTERS_PER_KEPT_TOKEN = 32
_STRING_BATCH_SIZE = 32


class TextRow(NamedTuple):
    position: str
    """Where it stands in the data, for messages."""
    text: str | list[dict[str, Any]]
    """A text, or the messages of a chat."""
    pair: str | None = None
    label: Any = None
    group: Any = None

    @property
    def has_text(self) -> bool:
        return bool(self.text) and not (isinstance(self.text, str) and self.text.isspace())


def max_tokens(request: ReadRequest) -> int | None:
    """Return the most tokens in a sample: the user's `length`, within the model's limit."""
    default = LANGUAGE_MODEL_LENGTH if request.model.task == "language" else None
    limits = (request.length or default, request.model.input_spec.most_tokens)
    return min(filter(None, limits), default=None)


@dataclass(frozen=True)
class TokenEncoder:
    """Encodes with the model's tokenizer and, for a chat, with its template."""

    request: ReadRequest

    def encode(self, row: TextRow) -> Inputs:
        """Return the tokenizer's outputs for one row, each of shape [1, tokens]."""
        request = self.request
        features = self._features(row, max_tokens(request))
        if not features[TOKENS]:
            raise request.error_at(row.position, "gives no tokens")
        return {key: np.array([ids], np.int64) for key, ids in request.accepted(features).items()}

    def samples(self, singles: Iterable[Batch]) -> Samples:
        """Batch single samples. Those of similar length share a batch, to save padding."""

        def by_length(remaining: Iterator[Batch]) -> Iterator[Batch]:
            while some := sorted(islice(remaining, _SORTED_AT_ONCE), key=token_count):
                yield from some

        return token_samples(by_length(iter(singles)), self.request)

    def _features(self, row: TextRow, length: int | None) -> Any:
        spec = self.request.model.input_spec
        pair = row.pair and self._shortened(row.pair, length)
        if spec.encode_text:
            sample = self._shortened(row.text, length) if isinstance(row.text, str) else row.text
            return spec.encode_text((sample, pair) if pair else sample, length)
        text = row.text if isinstance(row.text, str) else self._chat_as_text(row)
        # A chat template writes the special tokens itself, also if the data holds its result.
        start = getattr(spec.tokenizer, "bos_token", None)
        has_special_tokens = not isinstance(row.text, str) or (start and text.startswith(start))
        try:
            return spec.tokenizer(
                self._shortened(text, length),
                pair,
                add_special_tokens=not has_special_tokens,
                truncation=length is not None,
                max_length=length,
                return_attention_mask=True,
            )
        except (TypeError, ValueError) as error:
            problem = "is text that the tokenizer cannot encode"
            raise self.request.error_at(row.position, problem) from error

    def _chat_as_text(self, row: TextRow) -> str:
        tokenizer = self.request.model.input_spec.tokenizer
        if not tokenizer.chat_template:
            raise self.request.error(
                "holds chats, but the model's tokenizer has no chat template; give plain text, or "
                "use the model's chat version"
            )
        try:
            return str(tokenizer.apply_chat_template(row.text, tokenize=False))
        except (jinja2.TemplateError, TypeError, ValueError) as error:
            problem = f"is a chat that the model's template refuses: {error}"
            raise self.request.error_at(row.position, problem) from error

    def _shortened(self, text: str, length: int | None) -> str:
        """Return a part of a long text that gives the same tokens after truncation to `length`.

        A tokenizer encodes the whole text before it truncates, at about 100 bytes a character.
        """
        if length is None:
            return text
        tokenizer = self.request.model.input_spec.tokenizer
        size = _CHARACTERS_PER_KEPT_TOKEN * length
        while size < len(text):
            part = text[-size:] if tokenizer.truncation_side == "left" else text[:size]
            # With twice the tokens, the word that was cut in two lies far from those that stay.
            if len(tokenizer(part, verbose=False)[TOKENS]) >= 2 * length:
                return part
            size *= 2
        return text


@dataclass(frozen=True)
class StringEncoder:
    """Passes text on as it is, to a model such as a Keras one with `TextVectorization`."""

    request: ReadRequest
    shape: tuple[int, ...]
    """The shape of a batch of one string."""

    def encode(self, row: TextRow) -> Inputs:
        if not isinstance(row.text, str) or row.pair:
            raise self.request.error_at(
                row.position, "is a chat or a pair of texts, but the model takes a single string"
            )
        strings = np.full(self.shape, None, object)
        strings.fill(row.text.encode(errors="replace"))
        names = self.request.model.input_spec.names
        return strings if names is None else tf.nest.pack_sequence_as(names, [strings])

    def samples(self, singles: Iterable[Batch]) -> Samples:
        return Samples(singles, self.request.purpose, partial(in_batches_of, _STRING_BATCH_SIZE))


TextEncoder = TokenEncoder | StringEncoder


def text_encoder(request: ReadRequest, kind: str = "text") -> TextEncoder:
    """Return the encoder that suits the model. One without a tokenizer is tried on a string.

    If the model takes no text, the error calls the data `kind`.
    """
    spec = request.model.input_spec
    if spec.tokenizer is not None:
        return TokenEncoder(request)
    for shape in ((1,), (1, 1)) if len(request.input_names) <= 1 else ():
        encoder = StringEncoder(request, shape)
        trial = Batch(encoder.encode(TextRow("", "a text")))
        try:
            request.model.run(trial.rows(np.zeros(spec.batch_size or 1, int)).inputs)
        except Exception:  # A user's `call` can fail in any way.
            continue
        return encoder
    raise request.lacks(kind, "tokenizer")
