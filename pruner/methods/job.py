"""What a method is given."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from pruner.masks.arrays import as_tensor
from pruner.models.protocol import Model
from pruner.models.spool import Spool
from pruner.recipes.plan import Plan
from pruner.reporting.progress import Progress

Read = Callable[[str], Any]
"""Gives a weight's values by its name, as an array or a tensor."""


@dataclass(frozen=True)
class Job:
    plan: Plan
    read: Read

    def tensor(self, name: str) -> tf.Tensor:
        return as_tensor(self.read(name))


@dataclass(frozen=True)
class CalibratedJob(Job):
    """A job that came with samples."""

    model: Model
    batches: Spool
    progress: Progress
