"""The inputs of a pruning method: a plan, the dense weights, and perhaps calibration samples.

The plan is the user's recipe resolved against one model: which tensors to prune, and by how much.
The dense weights are those of the model before pruning. Calibration samples are unlabelled inputs
that a method runs through the model to measure its activations.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Generic, TypeVar

import tensorflow as tf

from pruner.data.disk_list import DiskList
from pruner.data.overlap import number_by_content
from pruner.data.runnable import Inputs
from pruner.masks.arrays import as_tensor
from pruner.methods.importance import Importance
from pruner.models.protocol import Model
from pruner.recipes.plan import BasePlan
from pruner.reporting.progress import Progress

Read = Callable[[str], Any]
"""Returns a dense weight by its name, as an array or a tensor."""

ENOUGH_PHOTOGRAPHS, _LEAST_PHOTOGRAPH_SIDE = 128, 64

PlanType = TypeVar("PlanType", bound=BasePlan, covariant=True)


@dataclass(frozen=True)
class Context(Generic[PlanType]):
    """All that a method needs if it works without samples."""

    plan: PlanType
    read: Read

    def tensor(self, name: str) -> tf.Tensor:
        """Return the dense weight of this name as a tensor, in its stored shape."""
        return as_tensor(self.read(name))


@dataclass(frozen=True)
class CalibrationContext(Context[PlanType]):
    """Adds the dense model, and the batches of calibration samples to run it on."""

    model: Model
    batches: DiskList
    """The model's inputs, one batch for each item. They are kept on disk to save memory."""
    progress: Progress
    importance: Importance
    """How much the output of `model` depends on each layer's outputs, from gradients on `batches`.

    It is measured on first use and then kept, so all the models that a search tries share it.
    """

    @cached_property
    def distinct_share(self) -> float:
        """The fraction of the calibration samples, up to 1, that do not repeat an earlier one."""
        numbers = number_by_content(self.batches)
        return (int(numbers.max()) + 1) / len(numbers)

    @cached_property
    def photographs(self) -> int:
        """The number of calibration samples if they are large colour images, and otherwise 0."""
        has_photographs = _count_photographs(self.batches[0])  # If not, no more is read.
        return has_photographs and sum(map(_count_photographs, self.batches))


def _count_photographs(batch: Inputs) -> int:
    """Return the size of a batch of large colour images, or 0 for a batch of anything else."""
    first = tf.nest.flatten(batch)[0]
    if first.ndim != 4:
        return 0
    channels, shorter_side, _ = sorted(first.shape[1:])
    return len(first) if channels == 3 and shorter_side >= _LEAST_PHOTOGRAPH_SIDE else 0
