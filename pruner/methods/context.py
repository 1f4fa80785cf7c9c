"""What a pruning method is given: a plan, the dense weights, and perhaps calibration samples."""

import zlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Generic, TypeVar

import numpy as np
import tensorflow as tf

from pruner.data.disk_list import DiskList
from pruner.masks.arrays import as_tensor
from pruner.methods.importance import Importance
from pruner.models.protocol import Model
from pruner.recipes.plan import BasePlan
from pruner.reporting.progress import Progress

Read = Callable[[str], Any]
"""Returns a dense weight by its name, as an array or a tensor."""

PlanType = TypeVar("PlanType", bound=BasePlan, covariant=True)


@dataclass(frozen=True)
class Context(Generic[PlanType]):
    """All that a method needs if it works without samples."""

    plan: PlanType
    read: Read

    def tensor(self, name: str) -> tf.Tensor:
        return as_tensor(self.read(name))


@dataclass(frozen=True)
class CalibrationContext(Context[PlanType]):
    """Adds the dense model, and the batches of calibration samples to run it on."""

    model: Model
    batches: DiskList
    progress: Progress
    importance: Importance
    """Of `model` on `batches`. All the candidates of a search share it."""

    @cached_property
    def distinct_share(self) -> float:
        """The share of the samples that do not repeat an earlier one."""
        digests = [
            zlib.crc32(b"".join(np.asarray(x[row]).tobytes() for x in arrays))
            for arrays in map(tf.nest.flatten, self.batches)
            for row in range(min(map(len, arrays)))
        ]
        return len(set(digests)) / len(digests)
