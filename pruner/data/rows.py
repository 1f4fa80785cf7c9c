"""Chooses the wanted samples from rows of text, without holding the other rows in memory."""

import heapq
import math
from collections.abc import Callable, Iterable, Iterator

import numpy as np

from pruner.data.batches import Batch, evenly_spaced, group_id
from pruner.data.samples import Samples
from pruner.data.text import TextEncoder, TextRow

_CALIBRATION_ROWS = 1024


def row_samples(read_rows: Callable[[], Iterable[TextRow]], encoder: TextEncoder) -> Samples:
    """Make a sample of each chosen row. Rows without text are left out.

    `read_rows` is called twice. The first pass counts the rows and checks every label. The second
    encodes evenly spaced rows or, if the rows have groups, whole groups.
    """

    def rows() -> Iterator[TextRow]:
        return (row for row in read_rows() if row.has_text)

    request = encoder.request
    limit = request.sample_limit(_CALIBRATION_ROWS)
    groups = _GroupChoice(limit)
    count = grouped = 0
    for row in rows():
        request.label_reader.check(row.position, row.label)
        count += 1
        if row.group is not None:
            grouped += 1
            groups.add(group_id(row.group))
        if 0 < grouped < count:
            raise request.error_at(row.position, "has no group while others have, or the reverse")

    def chosen() -> Iterator[TextRow]:
        if grouped:
            return (row for row in rows() if group_id(row.group) in groups.sizes)
        indices = set(evenly_spaced(count, limit).tolist()) if limit else range(count)
        return (row for index, row in enumerate(rows()) if index in indices)

    def sample(row: TextRow) -> Batch:
        ids = np.array([group_id(row.group)], np.int64) if grouped else None
        return Batch(encoder.encode(row), request.label_reader.numbers([row.label]), ids)

    return encoder.samples(map(sample, chosen()))


class _GroupChoice:
    """Keeps the groups with the smallest ids that have at most `limit` rows, or else one group.

    The ids are hashes, so this is a fair sample, whatever the order of the rows. It needs no
    memory for the groups that are not kept.
    """

    def __init__(self, limit: int | None) -> None:
        self.sizes: dict[int, int] = {}
        """The number of rows in each kept group, by its id."""
        self._limit, self._rows = limit or math.inf, 0
        self._negated_ids: list[int] = []  # A heap that gives the largest id first.
        self._smallest_dropped = math.inf

    def add(self, group: int) -> None:
        """Count one row of a group."""
        if group >= self._smallest_dropped:
            return
        if group not in self.sizes:
            heapq.heappush(self._negated_ids, -group)
        self.sizes[group] = self.sizes.get(group, 0) + 1
        self._rows += 1
        while self._rows > self._limit and len(self.sizes) > 1:
            self._smallest_dropped = dropped = -heapq.heappop(self._negated_ids)
            self._rows -= self.sizes.pop(dropped)
