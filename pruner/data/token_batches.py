"""Pads samples of tokens into batches of a bounded size."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np

from pruner.data.batches import Batch, map_arrays
from pruner.data.request import MASK, TOKENS, ReadRequest
from pruner.data.samples import Samples


def token_samples(pieces: Iterable[Batch], request: ReadRequest) -> Samples:
    """Regroup batches of tokens, in their order, and pad them on the right."""
    spec = request.model.input_spec
    padding_token = spec.tokenizer.pad_token_id or 0
    batching = _TokenBatching(request.tokens_per_batch, padding_token, spec.ignores_padding)
    return Samples(batching(pieces), request.purpose, batching)


def token_count(batch: Batch) -> int:
    """Return the number of tokens in each row of a batch, padding included."""
    return int(batch.inputs[MASK].shape[1])


@dataclass(frozen=True)
class _TokenBatching:
    """Fills each batch up to a number of tokens, padding included."""

    budget: int
    padding_token: int
    mixes_lengths: bool

    def __call__(self, pieces: Iterable[Batch]) -> Iterator[Batch]:
        waiting: list[Batch] = []
        widest = 0
        for piece in pieces:
            for row in map(partial(_unpadded_row, piece), range(piece.size)):
                fits = max(widest, token_count(row)) * (len(waiting) + 1) <= self.budget
                if waiting and not (fits and (self.mixes_lengths or token_count(row) == widest)):
                    yield self._padded(waiting, widest)
                    waiting, widest = [], 0
                waiting.append(row)
                widest = max(widest, token_count(row))
        if waiting:
            yield self._padded(waiting, widest)

    def _padded(self, rows: list[Batch], width: int) -> Batch:
        inputs = {}
        for key in rows[0].inputs:
            filler = self.padding_token if key == TOKENS else 0
            inputs[key] = np.full((len(rows), width), filler, np.int64)
            for index, row in enumerate(rows):
                inputs[key][index, : token_count(row)] = row.inputs[key][0]
        labels = map_arrays(lambda *each: np.concatenate(each), *(row.labels for row in rows))
        groups = map_arrays(lambda *each: np.concatenate(each), *(row.groups for row in rows))
        return Batch(inputs, labels, groups)


def _unpadded_row(batch: Batch, index: int) -> Batch:
    row = batch.rows(slice(index, index + 1))
    length = row.inputs[MASK].sum()
    return row._replace(inputs={key: ids[:, :length] for key, ids in row.inputs.items()})
