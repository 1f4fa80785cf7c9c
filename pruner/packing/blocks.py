"""Finds the block size of a tensor's zeros, and splits it into kept values and an index.

The index has a bit for each block, which is 1 if the block is kept. `words` are a tensor's elements
viewed as unsigned integers of the same size.
"""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

Mask = NDArray[np.bool_]

# A block size is tried if this share of the changes between zero and non-zero lie on its block
# boundaries. Shares below 1 allow for weights that happen to be zero inside kept blocks.
_EXPLAINED_SHARES = (1.0, 0.97, 0.85, 0.6, 0.3)
_LARGEST_BLOCK = 1024  # Along one axis. Larger blocks would save next to nothing of the index.


@dataclass(frozen=True)
class Tiling:
    """A shape in which to view a tensor's elements, and a block size for each of its axes."""

    view: tuple[int, ...]
    block: tuple[int, ...]

    @property
    def grid(self) -> tuple[int, ...]:
        """The number of blocks along each axis."""
        return tuple(-(-size // step) for size, step in zip(self.view, self.block, strict=True))

    @property
    def index_bytes(self) -> int:
        return -(-math.prod(self.grid) // 8)

    def kept_blocks(self, nonzero: Mask) -> Mask:
        """Return, in the shape of `grid`, whether each block has a non-zero element."""
        kept = nonzero.reshape(self.view)
        for axis, step in enumerate(self.block):
            kept = _any_within(kept, axis, step)
        return kept

    def expand(self, kept_blocks: Mask) -> Mask:
        """Return, for each element in storage order, whether its block is kept."""
        kept = kept_blocks
        for axis in reversed(range(kept.ndim)):
            size, step = self.view[axis], self.block[axis]
            if step > 1:
                kept = kept.repeat(np.diff(np.arange(0, size, step), append=size), axis)
        return kept.ravel()

    def count_kept(self, kept_blocks: Mask) -> int:
        """Count the elements of the kept blocks. Blocks at the far edges may be partial."""
        counts: NDArray[Any] = kept_blocks
        for size, step in reversed(list(zip(self.view, self.block, strict=True))):
            overhang = -size % step
            counts = counts.sum(-1) * step - counts[..., -1] * overhang
        return int(counts)


def find_tiling(words: NDArray[Any]) -> tuple[Tiling, int]:
    """Return the tiling that stores `words` in the fewest bytes, and how many of them it keeps."""
    nonzero = words != 0
    counts = {t: t.count_kept(t.kept_blocks(nonzero)) for t in _candidate_tilings(nonzero)}
    best = min(counts, key=lambda tiling: counts[tiling] * words.itemsize + tiling.index_bytes)
    return best, counts[best]


def split(words: NDArray[Any], tiling: Tiling) -> tuple[NDArray[Any], NDArray[np.uint8]]:
    """Return the elements of the kept blocks, flat, and the index."""
    kept_blocks = tiling.kept_blocks(words != 0)
    return words.ravel()[tiling.expand(kept_blocks)], np.packbits(kept_blocks, bitorder="little")


def join(values: NDArray[Any], index: NDArray[np.uint8], tiling: Tiling) -> NDArray[Any]:
    """Undo `split`, and return the flat tensor. Raises ValueError if the parts do not fit."""
    bits = np.unpackbits(index, count=math.prod(tiling.grid), bitorder="little")
    kept = tiling.expand(bits.view(np.bool_).reshape(tiling.grid))
    words = np.zeros(kept.size, values.dtype)
    words[kept] = values
    return words


def _candidate_tilings(nonzero: Mask) -> Iterator[Tiling]:
    shape = nonzero.shape
    # Blocks may cross attention heads, and are then boxes only in a view that merges axes.
    matrices = [(math.prod(shape[:cut]), math.prod(shape[cut:])) for cut in range(1, len(shape))]
    for view in dict.fromkeys([shape, *matrices]):
        viewed = nonzero.reshape(view)
        sizes = [_candidate_sizes(viewed, axis) for axis in range(len(view))]
        yield from (Tiling(view, block) for block in itertools.product(*sizes))


def _candidate_sizes(nonzero: Mask, axis: int) -> list[int]:
    length = nonzero.shape[axis]
    slices = nonzero.reshape(math.prod(nonzero.shape[:axis]), length, -1)
    changes = (slices[:, 1:] != slices[:, :-1]).sum(axis=(0, 2))
    total = changes.sum()
    if not total:
        return [length]
    sizes = np.arange(1, min(length, _LARGEST_BLOCK + 1))
    explained = np.array([changes[size - 1 :: size].sum() for size in sizes])
    largest = (int(sizes[explained >= share * total].max()) for share in _EXPLAINED_SHARES)
    return sorted({*largest, length})


def _any_within(mask: Mask, axis: int, step: int) -> Mask:
    """Reduce each run of `step` elements along `axis` to whether any of them is True."""
    if step == 1:
        return mask
    if step == mask.shape[axis]:
        return np.asarray(mask.any(axis, keepdims=True))
    slices = np.moveaxis(mask, axis, 0)
    result = slices[::step].copy(order="K")
    for start in range(1, step):
        part = slices[start::step]
        result[: len(part)] |= part
    return np.moveaxis(result, 0, axis)
