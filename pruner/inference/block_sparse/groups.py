"""Rearranges a block-sparse matrix into a few dense arrays, one for each group of columns.

A column of blocks is a small dense matrix over the inputs that its kept blocks read. Columns with
equally many blocks can be stacked and multiplied in one batched product, so each column is padded
with zero blocks up to the count of its group.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pruner.packing.blocks import Tiling

Group = tuple[Any, Any]
"""Blocks as `[columns, width, blocks × height]`, and the row of each as `[columns, blocks]`."""

_GROUP_COST = 0.04
"""One more group takes about as long as multiplying this share of the kept blocks."""


@dataclass(frozen=True)
class ColumnGroups:
    """The kept blocks of an `[inputs, outputs]` matrix."""

    blocks: list[NDArray[Any]]
    """For each group, its weights as `[columns, block width, blocks in each × block height]`."""
    rows: list[NDArray[np.intp]]
    """For each group, the row of each of its blocks as `[columns, blocks in each]`."""
    order: NDArray[np.intp]
    """For each column of the matrix, its position among the columns of all groups."""


def group_columns(matrix: NDArray[Any], block: tuple[int, ...]) -> ColumnGroups:
    """Divide `matrix` into blocks of `(height, width)`, and group the columns of blocks."""
    tiling = Tiling(matrix.shape, block)
    (height, width), (row_count, column_count) = block, tiling.grid
    padded = np.pad(matrix, [(0, -len(matrix) % height), (0, -matrix.shape[1] % width)])
    all_blocks = padded.reshape(row_count, height, column_count, width).transpose(2, 0, 1, 3)
    kept = tiling.kept_blocks(matrix != 0).T
    counts = kept.sum(axis=1)
    sizes = group_sizes(counts)
    group_of = np.searchsorted(sizes, counts)
    # Kept rows sort first, so a column is padded with zero blocks that it really has.
    kept_rows_first = np.argsort(~kept, axis=1, kind="stable")

    blocks, rows = [], []
    for group, size in enumerate(sizes):
        columns = np.flatnonzero(group_of == group)
        rows.append(np.sort(kept_rows_first[columns, :size]))
        stacked = all_blocks[columns[:, None], rows[-1]].reshape(len(columns), size * height, width)
        blocks.append(stacked.transpose(0, 2, 1))
    return ColumnGroups(blocks, rows, np.argsort(np.argsort(group_of, kind="stable")))


def group_sizes(counts: NDArray[np.intp]) -> list[int]:
    """Given each column's count of kept blocks, return the rising counts to pad the columns to.

    The choice minimises the number of blocks after padding plus a fixed cost for each group.

    >>> group_sizes(np.array([9, 10, 10, 1, 2, 2]))
    [2, 10]
    """
    sizes, columns = np.unique(counts, return_counts=True)
    columns_before = np.concatenate([[0], np.cumsum(columns)])
    group_cost = _GROUP_COST * counts.sum()
    # `costs[n]` and `choices[n]` are the best for the columns that have one of the first n sizes.
    costs = np.zeros(len(sizes) + 1)
    choices: list[list[int]] = [[]]
    for end, size in enumerate(sizes.tolist(), 1):
        by_start = costs[:end] + size * (columns_before[end] - columns_before[:end]) + group_cost
        costs[end] = by_start.min()
        choices.append([*choices[by_start.argmin()], size])
    return choices[-1]
