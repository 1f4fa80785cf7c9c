"""Groups: the slices of tensors that must be cut together for a model to get narrower."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

Part = Literal["produces", "carries", "reads"]
"""A kernel that makes the units, a tensor that passes them on one by one, or one that mixes them.

A unit is silenced, and has no effect on the model's outputs, once its slices that read are zero.
"""

Indices = NDArray[np.intp]


@dataclass(frozen=True, eq=False)
class Cut:
    """Where a group's units lie along one axis of one tensor."""

    tensor: str
    axis: int
    part: Part
    owners: Indices
    """For each index of the axis, the unit that it belongs to, or -1 if it is not the group's."""

    def indices_of(self, units: NDArray[np.bool_]) -> Indices:
        """The indices of the axis that belong to the flagged units."""
        return np.flatnonzero((self.owners >= 0) & units[self.owners])

    def __str__(self) -> str:
        return f"{self.tensor}, axis {self.axis}: {self.part}"


@dataclass(frozen=True, eq=False)
class Group:
    """Interchangeable units: channels, neurons or heads. Any of them can go, but never all."""

    name: str
    width: int
    cuts: tuple[Cut, ...]
    obstacle: str | None = None
    """Why it must stay whole."""
    setting: str | None = None
    """What states its width in the model's config. Groups that share one keep equal widths."""
    widths: tuple[int, ...] | None = None
    """The widths that the config can state, if it cannot state them all."""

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
    """For each tensor and axis, the indices that go. Several groups may share one axis."""
    removed: dict[str, dict[int, Indices]] = {}
    for group, units in kept.items():
        for cut in (cut for part in parts for cut in group.cuts_that(part)):
            if len(indices := cut.indices_of(~units)):
                axes = removed.setdefault(cut.tensor, {})
                axes[cut.axis] = np.union1d(axes.get(cut.axis, indices), indices)
    return removed
