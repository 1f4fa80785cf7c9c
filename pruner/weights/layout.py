"""Views any weight as `[positions, inputs, outputs]`, and divides that view into blocks.

A layout has a letter for each axis of a weight: `s` for a spatial position, `i` for inputs and `o`
for outputs. A Keras Conv2D kernel is "ssio", and a torch Linear weight is "oi". Merging the axes of
each letter, in the order "sio", gives the canonical view.
"""

import math
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from pruner.errors import PrunerError

CANONICAL = "sio"


def default_layout(rank: int) -> str | None:
    """Return Keras's layout for this rank, which is assumed where no other is known."""
    return "s" * (rank - 2) + "io" if 2 <= rank <= 5 else None


def axes_in_order(layout: str, letters: str = CANONICAL) -> list[int]:
    """Return the permutation that sorts axes by `letters`, keeping equal letters in order."""
    return sorted(range(len(layout)), key=lambda axis: letters.index(layout[axis]))


def view_shape(shape: Any, layout: str, letters: str = CANONICAL) -> tuple[Any, ...]:
    """Return the shape after the axes of each letter are merged into one."""
    return tuple(
        math.prod(
            size for size, axis_letter in zip(shape, layout, strict=True) if axis_letter == letter
        )
        for letter in letters
    )


@dataclass(frozen=True)
class Grid:
    """The blocks of one weight. `view` and `block` are (positions, inputs, outputs)."""

    layout: str
    view: tuple[int, ...]
    block: tuple[int, ...]

    @classmethod
    def over(cls, shape: tuple[int, ...], layout: str | None, block: tuple[int, int]) -> Self:
        """Divide a weight into blocks of (inputs, outputs), where -1 means the whole axis."""
        if len(shape) < 2 or 0 in shape:
            raise PrunerError(f"shape {list(shape)} has no inputs and outputs to lay blocks over")
        layout = layout or default_layout(len(shape))
        if layout is None:
            raise PrunerError(f"shape {list(shape)} has no default layout; give one")
        if len(layout) != len(shape):
            raise PrunerError(f"layout {layout!r} needs a letter for each axis of {list(shape)}")
        view = view_shape(shape, layout)
        wanted = (-1 if block[0] == -1 else 1, *block)
        dims = (size if n == -1 else min(n, size) for n, size in zip(wanted, view, strict=True))
        return cls(layout, view, tuple(dims))

    @property
    def shape(self) -> tuple[int, ...]:
        """The number of blocks along each axis, which is also the shape of their scores."""
        return tuple(-(-size // dim) for size, dim in zip(self.view, self.block, strict=True))

    @property
    def blocks(self) -> int:
        return math.prod(self.shape)

    @property
    def weights(self) -> int:
        return math.prod(self.view)

    @property
    def has_edge_blocks(self) -> bool:
        """Whether some blocks are smaller, because the block size does not divide an axis."""
        return self.blocks * math.prod(self.block) != self.weights

    def block_sizes(self) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """Return the heights and widths of the blocks. Positions and inputs both count as rows."""
        positions, inputs, outputs = (
            np.minimum(dim, size - np.arange(0, size, dim))
            for size, dim in zip(self.view, self.block, strict=True)
        )
        return np.outer(positions, inputs).ravel(), outputs

    def weights_in(self, chosen: NDArray[np.bool_]) -> int:
        """Count the weights in the chosen blocks."""
        heights, widths = self.block_sizes()
        rows = chosen.reshape(len(heights), len(widths))
        if not self.has_edge_blocks:
            return int(np.count_nonzero(rows)) * math.prod(self.block)
        per_row = np.count_nonzero(rows[:, :-1], axis=1) * widths[0] + rows[:, -1] * widths[-1]
        return int(heights @ per_row)
