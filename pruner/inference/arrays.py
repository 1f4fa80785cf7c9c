"""Named arrays, which are what an exported file takes and gives."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

Arrays = Mapping[str, NDArray[Any]]
"""One batch of inputs or outputs, under their names in the file, with the batch axis first."""


def row_count(arrays: Arrays) -> int:
    return len(next(iter(arrays.values())))


def split_rows(arrays: Arrays, size: int) -> Iterator[Arrays]:
    """Yield batches of exactly `size` rows. The last one is filled up by repeating rows."""
    count = row_count(arrays)
    for start in range(0, count, size):
        rows = np.arange(start, start + size) % count
        yield {name: values[rows] for name, values in arrays.items()}
