"""Chooses the batches on which an export is checked, and those that give its int8 ranges."""

from collections.abc import Iterator
from contextlib import closing

from pruner.data import Samples, thinned
from pruner.data.batches import filled_batches
from pruner.inference.sources.protocol import Arrays, Source


def check_examples(
    source: Source, samples: Samples | None, batch_size: int | None, count: int = 8
) -> list[Arrays]:
    """Return `count` evenly spaced samples, or random ones if there are none.

    Unless the file takes only `batch_size` rows, they come in batches of several shapes, which
    shows whether the exporter took a size from its trace for a constant.
    """
    count = max(count, batch_size or 1)
    if samples is None:
        batches = source.random_batches(batch_size or max(count // 2, 2))
        first = next(filled_batches(batches[0], 1))
    else:
        with closing(thinned(samples, count)) as chosen:
            batches = list(map(source.named, chosen.inputs))
            # Batched by itself, a sentence loses its padding and so has another length too.
            row = next(iter(chosen)).rows(slice(1))
            first = source.named(next(samples.batching([row]), row).inputs)
    if batch_size:
        return [part for batch in batches for part in filled_batches(batch, batch_size)]
    return [first, *batches]


def calibration_examples(
    source: Source, samples: Samples, batch_size: int, count: int
) -> Iterator[Arrays]:
    """Yield up to `count` evenly spaced samples, in batches of `batch_size`."""
    with closing(thinned(samples, count)) as chosen:
        for inputs in chosen.inputs:
            yield from filled_batches(source.named(inputs), batch_size)
