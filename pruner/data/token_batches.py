"""Pads samples of tokens into batches of a bounded size."""

from collections.abc import Iterable, Iterator

import numpy as np

from pruner.data.batches import Batch, map_arrays
from pruner.data.request import MASK, TOKENS, ReadRequest
from pruner.data.samples import Samples


def token_samples(pieces: Iterable[Batch], request: ReadRequest) -> Samples:
    """Regroup batches of tokens, in their order, and pad them on the right."""
    spec = request.model.input_spec
    padding_token = spec.tokenizer.pad_token_id or 0
    budget, mixes_lengths = request.tokens_per_batch, spec.ignores_padding

    def batching(pieces: Iterable[Batch]) -> Iterator[Batch]:
        """Fill each batch up to the budget of tokens, padding included."""
        waiting: list[Batch] = []
        widest = 0
        for row in (_unpadded(single) for piece in pieces for single in piece.singles()):
            fits = max(widest, token_count(row)) * (len(waiting) + 1) <= budget
            if waiting and not (fits and (mixes_lengths or token_count(row) == widest)):
                yield _padded(waiting, widest, padding_token)
                waiting, widest = [], 0
            waiting.append(row)
            widest = max(widest, token_count(row))
        if waiting:
            yield _padded(waiting, widest, padding_token)

    return Samples(pieces, request.purpose, batching)


def token_count(batch: Batch) -> int:
    """Return the number of tokens in each row of a batch, padding included."""
    return int(batch.inputs[MASK].shape[1])


def _padded(rows: list[Batch], width: int, padding_token: int) -> Batch:
    inputs = {}
    for key in rows[0].inputs:
        inputs[key] = np.full((len(rows), width), padding_token if key == TOKENS else 0, np.int64)
        for index, row in enumerate(rows):
            inputs[key][index, : token_count(row)] = row.inputs[key][0]
    labels = map_arrays(lambda *each: np.concatenate(each), *(row.labels for row in rows))
    groups = map_arrays(lambda *each: np.concatenate(each), *(row.groups for row in rows))
    return Batch(inputs, labels, groups)


def _unpadded(row: Batch) -> Batch:
    length = row.inputs[MASK].sum()
    return row._replace(inputs={key: ids[:, :length] for key, ids in row.inputs.items()})
