"""What a method is given."""

import zlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import tensorflow as tf

from pruner.data.disk_list import DiskList
from pruner.masks.arrays import as_tensor
from pruner.models.protocol import Model
from pruner.recipes.plan import Plan
from pruner.reporting.progress import Progress

Read = Callable[[str], Any]
"""Gives a weight's values by its name, as an array or a tensor."""


@dataclass(frozen=True)
class Context:
    plan: Plan
    read: Read

    def tensor(self, name: str) -> tf.Tensor:
        return as_tensor(self.read(name))


@dataclass(frozen=True)
class CalibrationContext(Context):
    """A job that came with samples."""

    model: Model
    batches: DiskList
    progress: Progress

    @cached_property
    def distinct_share(self) -> float:
        """The share of the samples that repeat no earlier one."""
        digests = [
            zlib.crc32(b"".join(np.asarray(x[row]).tobytes() for x in arrays))
            for arrays in map(tf.nest.flatten, self.batches)
            for row in range(min(map(len, arrays)))
        ]
        return len(set(digests)) / len(digests)
