"""Turns text into batches of tokens, with the model's own tokenizer."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from pruner.data.batches import Batch, evenly_spaced, map_arrays
from pruner.data.labels import read_labels
from pruner.data.request import MASK, TOKENS, ReadRequest
from pruner.data.samples import Samples
from pruner.errors import PrunerError

_SENTENCES = 1024
_WINDOWS = 64
_WINDOW_LENGTH = 256
_SORTED_AT_ONCE = 4096
_MOST_RUNNING_CHARACTERS = 50_000_000


class Sentence(NamedTuple):
    position: str
    """Where it stands in the data, for messages."""
    text: str
    pair: str | None = None
    label: Any = None


def sentence_samples(sentences: Sequence[Sentence], request: ReadRequest) -> Samples:
    """A sample for each sentence. Those of similar length share a batch, to save padding."""
    sentences = [sentence for sentence in sentences if sentence.text.strip()]
    labels = read_labels(((s.position, s.label) for s in sentences), request)
    chosen = evenly_spaced(len(sentences), request.sample_limit(_SENTENCES))
    length = _length(request)

    def encoded(index: int) -> Batch:
        tokens = _encoded(sentences[index], length, request)
        return Batch(tokens, None if labels is None else labels[index : index + 1])

    def by_length() -> Iterator[Batch]:
        for start in range(0, len(chosen), _SORTED_AT_ONCE):
            yield from sorted(map(encoded, chosen[start : start + _SORTED_AT_ONCE]), key=_width)

    return _samples(by_length(), request)


def window_samples(text: str, request: ReadRequest) -> Samples:
    """Encode running text whole, cut it into consecutive windows, and take some of them."""
    if len(text) > _MOST_RUNNING_CHARACTERS:
        raise request.error(
            f"has more than {_MOST_RUNNING_CHARACTERS:,} characters, which is too long to encode "
            "as one running text; give a part of it"
        )
    tokens = np.array(request.model.input_spec.tokenizer(text, verbose=False)[TOKENS], np.int64)
    if len(tokens) < 2 or not text.strip():
        raise request.error("is empty, or too short to predict one token from another")
    length = min(_length(request) or _WINDOW_LENGTH, len(tokens))
    windows = tokens[: len(tokens) // length * length].reshape(-1, length)
    windows = windows[evenly_spaced(len(windows), request.limit or _WINDOWS)]
    return _samples([Batch({TOKENS: windows, MASK: np.ones_like(windows)})], request)


def _length(request: ReadRequest) -> int | None:
    wanted = request.length or (_WINDOW_LENGTH if request.model.task == "language" else None)
    return min(filter(None, (wanted, request.model.input_spec.most_tokens)), default=None)


def _encoded(sentence: Sentence, length: int | None, request: ReadRequest) -> dict[str, Any]:
    where = f"{request.source}, {sentence.position},"
    try:
        features = request.model.input_spec.tokenizer(
            sentence.text,
            sentence.pair,
            truncation=length is not None,
            max_length=length,
            return_attention_mask=True,
        )
    except (TypeError, ValueError) as error:
        raise PrunerError(f"{where} is text that the tokenizer cannot encode") from error
    if not features[TOKENS]:
        raise PrunerError(f"{where} gives no tokens")
    return {key: np.array([ids], np.int64) for key, ids in request.accepted(features).items()}


def _width(batch: Batch) -> int:
    return int(batch.inputs[MASK].shape[1])


@dataclass(frozen=True)
class _TokenBatching:
    """Fills each batch up to a number of tokens, padding included."""

    budget: int
    padding_token: int

    def __call__(self, pieces: Iterable[Batch]) -> Iterator[Batch]:
        waiting: list[Batch] = []
        widest = 0
        for piece in pieces:
            for row in map(partial(_unpadded_row, piece), range(piece.size)):
                if waiting and max(widest, _width(row)) * (len(waiting) + 1) > self.budget:
                    yield self._padded(waiting, widest)
                    waiting, widest = [], 0
                waiting.append(row)
                widest = max(widest, _width(row))
        if waiting:
            yield self._padded(waiting, widest)

    def _padded(self, rows: list[Batch], width: int) -> Batch:
        inputs = {}
        for key in rows[0].inputs:
            filler = self.padding_token if key == TOKENS else 0
            inputs[key] = np.full((len(rows), width), filler, np.int64)
            for index, row in enumerate(rows):
                inputs[key][index, : _width(row)] = row.inputs[key][0]
        labels = map_arrays(lambda *each: np.concatenate(each), *(row.labels for row in rows))
        groups = map_arrays(lambda *each: np.concatenate(each), *(row.groups for row in rows))
        return Batch(inputs, labels, groups)


def _unpadded_row(batch: Batch, index: int) -> Batch:
    row = batch.rows(slice(index, index + 1))
    length = row.inputs[MASK].sum()
    return row._replace(inputs={key: ids[:, :length] for key, ids in row.inputs.items()})


def _samples(pieces: Iterable[Batch], request: ReadRequest) -> Samples:
    padding_token = request.model.input_spec.tokenizer.pad_token_id or 0
    batching = _TokenBatching(request.tokens_per_batch, padding_token)
    return Samples(batching(pieces), request.purpose, batching)
