"""Dependency groups for structured pruning.

A unit is a channel, a neuron or an attention head. A group is a set of interchangeable units,
together with every tensor slice that must be removed when one of them is.
"""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from pruner.weights.tensors import TensorInfo

Part = Literal["produces", "carries", "reads"]
"""How a tensor relates to a group's units.

"produces": the units are its outputs, as with a layer's kernel. "carries": it treats each unit
separately, as a batch norm does. "reads": the units are its inputs, as with the next layer's
kernel. A unit has no effect on the model's outputs once its slices in every reading tensor are
zero.
"""

Indices = NDArray[np.intp]


@dataclass(frozen=True, eq=False)
class Cut:
    """Which indices along one axis of one tensor belong to which of a group's units."""

    tensor: str
    axis: int
    part: Part
    owners: Indices
    """For each index of the axis, the unit that it belongs to, or -1 if it is not the group's."""

    def indices_of(self, units: NDArray[np.bool_]) -> Indices:
        """Return the indices of the axis that belong to the units that are True in `units`."""
        return np.flatnonzero((self.owners >= 0) & units[self.owners])

    def __str__(self) -> str:
        return f"{self.tensor}, axis {self.axis}: {self.part}"


@dataclass(frozen=True, eq=False)
class Group:
    """Interchangeable channels, neurons or heads. Any can be removed, but one must remain."""

    name: str
    width: int
    cuts: tuple[Cut, ...]
    obstacle: str | None = None
    """Why no unit can be removed, if that is so."""
    setting: str | None = None
    """The config key that holds its width. Groups with the same key must keep equal widths."""
    widths: tuple[int, ...] | None = None
    """The widths that the config can express, or None if it can express any."""
    config_obstacle: str | None = None
    """Why no config can state a narrower group.

    Like `setting` and `widths`, this limits only an output that is loaded from a config.
    """

    def cuts_that(self, part: Part) -> list[Cut]:
        return [cut for cut in self.cuts if cut.part == part]

    def __str__(self) -> str:
        whole = f", whole: {self.obstacle}" if self.obstacle else ""
        return "\n  ".join([f"{self.name} ({self.width} units{whole})", *map(str, self.cuts)])


KeptUnits = Mapping[Group, NDArray[np.bool_]]
"""For each group that is cut, True for each unit that stays."""


def removed_indices(
    kept: KeptUnits, parts: Iterable[Part] = ("produces", "carries", "reads")
) -> dict[str, dict[int, Indices]]:
    """Return the indices to remove, by tensor and axis. Several groups may share one axis."""
    removed: dict[str, dict[int, Indices]] = {}
    for group, units in kept.items():
        for cut in (cut for part in parts for cut in group.cuts_that(part)):
            if len(indices := cut.indices_of(~units)):
                axes = removed.setdefault(cut.tensor, {})
                axes[cut.axis] = np.union1d(axes.get(cut.axis, indices), indices)
    return removed


def first_units(widths: Mapping[Group, int]) -> KeptUnits:
    """Keep the first units of each group, for when only the resulting shapes matter."""
    return {group: np.arange(group.width) < width for group, width in widths.items()}


def remaining_shape(
    info: TensorInfo, removed: Mapping[str, Mapping[int, Indices]]
) -> tuple[int, ...]:
    """Return a tensor's shape without the indices that `removed_indices` gave."""
    axes = removed.get(info.follows or info.name, {})
    return tuple(size - len(axes.get(axis, ())) for axis, size in enumerate(info.shape))


def share_of_weights_removed(widths: Mapping[Group, int], tensors: Iterable[TensorInfo]) -> float:
    """Return the share of a model's weights that these widths remove, embeddings aside."""
    removed = removed_indices(first_units(widths))
    counted = [
        info
        for info in tensors
        if info.role not in ("embedding", "optimizer", "buffer") and not info.follows
    ]
    left = sum(math.prod(remaining_shape(info, removed)) for info in counted)
    return 1 - left / max(sum(info.size for info in counted), 1)
