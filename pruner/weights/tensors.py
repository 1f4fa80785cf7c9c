"""What is known about a tensor without reading it."""

import math
from dataclasses import dataclass
from typing import Literal

Role = Literal[
    "kernel",
    "embedding",
    "depthwise",
    "router",
    "quantised",
    "bias",
    "norm",
    "buffer",
    "optimizer",
    "other",
]

FLOAT_TYPES = ("float16", "bfloat16", "float32", "float64")


@dataclass(frozen=True)
class TensorInfo:
    """A tensor of a checkpoint or a live model, under the name that recipes match."""

    name: str
    shape: tuple[int, ...]
    dtype: str
    role: Role
    layout: str | None = None
    """A letter for each axis, if known: `s` for a position, `i` for inputs, `o` for outputs."""
    assumed: bool = False
    """Whether the role or the layout is a guess. The report marks guesses."""
    follows: str | None = None
    """If this is a tied copy or moving average of a weight, that weight. It gets the same mask."""
    norm_axes: tuple[int, ...] | None = None
    """The axes of the norm by which its layer divides it. No such slice may become all zero."""

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_matrix(self) -> bool:
        """Whether two or more axes are longer than 1, unlike those of a broadcast vector."""
        return sum(size > 1 for size in self.shape) > 1
