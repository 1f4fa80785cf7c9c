"""Cuts units out of a torch module by resizing its submodules, whatever its config can state."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch

from pruner.models.transformers.config_widths import WidthSetting
from pruner.models.transformers.network import CONFIG_PREFIX, Attribute, Network
from pruner.weights.groups import Group, KeptUnits, removed_indices


@dataclass(frozen=True, eq=False, kw_only=True)
class ModuleGroup(Group):
    """A group of units in a torch module."""

    attributes: tuple[Attribute, ...]
    """The integers that must change in proportion to the width, such as a count of heads."""
    stated_by: WidthSetting | None = None

    def narrowed(self, width: int) -> Self:
        """Return the group that is left by a cut to `width` units, whichever units they are."""
        if width == self.width:
            return self
        cuts = tuple(replace(cut, owners=cut.owners[cut.owners < width]) for cut in self.cuts)
        widths = self.widths and tuple(stated for stated in self.widths if stated <= width)
        return replace(self, width=width, cuts=cuts, widths=widths)


def cut_network(network: Network, kept: KeptUnits) -> Network:
    """Return a network with only the kept units. It shares every tensor that is not cut."""
    narrow = network.changed(_cut_tensors(network.stored, kept))
    for group, units in kept.items():
        for path, name in group.attributes if isinstance(group, ModuleGroup) else ():
            holder: Any = narrow.module.get_submodule(path)
            if name.startswith(CONFIG_PREFIX):  # All layers share one config until now.
                holder.config = copy.copy(holder.config)
                holder, name = holder.config, name.removeprefix(CONFIG_PREFIX)
            vars(holder)[name] = vars(holder)[name] * int(units.sum()) // group.width
    return narrow


def silenced_network(network: Network, kept: KeptUnits) -> Network:
    """Return the full-size network in which nothing reads the units that are not kept."""
    tensors: dict[str, torch.Tensor] = {}
    for name, axes in removed_indices(kept, ["reads"]).items():
        tensors[name] = network.stored[name].clone()
        for axis, indices in axes.items():
            tensors[name].index_fill_(axis, torch.tensor(indices), 0)
    return network.changed(tensors)


def _cut_tensors(stored: Mapping[str, torch.Tensor], kept: KeptUnits) -> dict[str, torch.Tensor]:
    tensors = {}
    for name, axes in removed_indices(kept).items():
        array = stored[name].numpy()
        for axis, indices in axes.items():
            array = np.delete(array, indices, axis)
        tensors[name] = torch.from_numpy(np.ascontiguousarray(array))
    return tensors
