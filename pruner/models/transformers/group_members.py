"""The tensor axes that make up a group, and which of their indices belong to which unit.

A unit is a neuron, a channel or an attention head. A group is a set of units of which any may be
removed, by deleting its slice from each of these axes.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from pruner.models.linear import Projection
from pruner.models.transformers.config_widths import WidthSetting
from pruner.models.transformers.forms import linear_form
from pruner.models.transformers.network import Attribute, Network
from pruner.models.transformers.resizing import ModuleGroup
from pruner.weights.groups import Cut, Part


class Member(NamedTuple):
    """One axis of one tensor that has a slice for each of a group's units."""

    path: str
    """The tensor's path in the module."""
    name: str
    """Its stored name."""
    axis: int
    size: int
    part: Part
    """Whether the tensor outputs the units, acts on each one alone, or takes them as input."""


@dataclass(frozen=True)
class Candidate:
    """Axes that seem to form a group. Only a trial cut shows whether they do."""

    members: Sequence[Member]
    width: int
    """The number of units."""
    attributes: tuple[Attribute, ...]
    """The integer attributes, such as a head count, that must change with the width."""
    counts_heads: bool
    stated_by: WidthSetting | None = None
    """The config values that set the width, if there are any."""
    widths: tuple[int, ...] | None = None
    """The widths that `stated_by` can express, or None if it can express any."""

    @property
    def name(self) -> str:
        first = next(member for member in self.members if member.part == "produces")
        return first.name.removesuffix(".weight")

    @property
    def is_fused(self) -> bool:
        """Whether one kernel produces several parts, such as query, key and value."""
        return any(member.size > read_size(self.members) for member in self.members)

    def group(self, *, is_interleaved: bool) -> ModuleGroup:
        """Return the group, with each index of each axis assigned to a unit.

        A fused kernel holds its parts, such as query, key and value, one after another. With
        `is_interleaved`, it holds all parts of the first unit, then all of the second, and so on.
        """
        cuts = []
        for member in self.members:
            part_size = member.size if is_interleaved else min(member.size, read_size(self.members))
            owners = np.arange(member.size, dtype=np.intp) // (part_size // self.width) % self.width
            cuts.append(Cut(member.name, member.axis, member.part, owners))
        return ModuleGroup(
            self.name,
            self.width,
            tuple(cuts),
            setting=self.stated_by.name if self.stated_by else None,
            widths=self.widths,
            attributes=self.attributes,
            stated_by=self.stated_by,
        )


def member_at(network: Network, path: str, axis: int) -> Member:
    """Describe one axis of the tensor at `path`, which is its key in the module's state dict."""
    name, (owner, _, attribute) = network.name_of[path], path.rpartition(".")
    form = linear_form(network.module.get_submodule(owner))
    part: Part = "carries"
    if form and attribute == "weight" and form.groups == 1:
        output_axis = int(isinstance(form, Projection) and form.layout == "io")
        part = "produces" if axis == output_axis else "reads"
    return Member(path, name, axis, network.stored[name].shape[axis], part)


def read_size(members: Sequence[Member]) -> int:
    """Return the number of inputs of the kernels that read the group."""
    return max(member.size for member in members if member.part == "reads")
