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
    """A letter per axis, where the source knows or can guess it."""
    assumed: bool = False
    """The role or the layout is a guess, which the report marks."""
    follows: str | None = None
    """The weight of which this is a stored average or copy, and whose mask it takes."""
    norm_axes: tuple[int, ...] | None = None
    """The layer divides it by its norm along these axes, so no such slice may lose every weight."""

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_matrix(self) -> bool:
        """It extends along two axes or more, unlike a vector that is shaped to broadcast."""
        return sum(size > 1 for size in self.shape) > 1
