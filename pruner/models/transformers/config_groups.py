"""Finds the groups of neurons or heads whose number is set by a value in config.json.

Each value, such as `intermediate_size`, is changed in a model without weights. The tensor axes that
change in proportion are then divided among the layers, which gives one candidate group for each.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from pruner.models.transformers.config_widths import Axis, ConfigProbe, WidthSetting
from pruner.models.transformers.group_members import Candidate, Member, member_at, read_size
from pruner.models.transformers.network import Network, is_within
from pruner.weights.groups import Group

_CONVERTED = "transformers converts its tensors as it loads them"


class ConfigGroups(NamedTuple):
    candidates: list[list[Candidate]]
    """For each config value that states a width, one candidate for each layer."""
    uncuttable: list[Group]
    """The groups that cannot be cut, because transformers converts their tensors on loading."""
    unstated_heads: list[WidthSetting]
    """Head counts that change no tensor's shape, because the head size is derived from them."""


def config_groups(network: Network) -> ConfigGroups:
    """Return the groups that the network's config suggests. No cut has been tested yet."""
    probe, found = ConfigProbe(network.spec), ConfigGroups([], [], [])
    taken_keys, taken_axes = set[str](), set[Axis]()
    for setting in probe.candidates():
        if taken_keys & setting.values.keys():
            continue
        # Head counts must often divide another value, so each is tried.
        trials = range(1, setting.steps) if setting.counts_heads else [setting.steps - 1]
        axes_at = {
            steps: axes for steps in trials if (axes := probe.following_axes(setting, steps))
        }
        axes = next(iter(axes_at.values()), [])
        if taken_axes.intersection(axes):  # A head's size moves the same axes as their count.
            continue
        if any(path not in network.name_of for path, _ in axes):
            found.uncuttable.append(Group(setting.name, setting.steps, (), _CONVERTED))
        elif candidates := _candidates(network, probe, setting, axes, list(axes_at)):
            found.candidates.append(candidates)
        elif setting.counts_heads and not axes:
            found.unstated_heads.append(setting)
        else:
            continue
        taken_keys.update(setting.values)
        taken_axes.update(axes)
    return found


def _candidates(
    network: Network,
    probe: ConfigProbe,
    setting: WidthSetting,
    axes: Sequence[Axis],
    accepted_steps: Sequence[int],
) -> list[Candidate]:
    """Return one for each layer, or none if the axes are not those of a width inside the layers."""
    layers = _by_layer([member_at(network, *axis) for axis in axes])
    read_sizes = {read_size(members) for members in layers.values()}
    if not layers or (len(read_sizes) > 1 and not (setting.counts_heads or setting.is_ratio)):
        return []
    # Where one ratio serves stages of several sizes, a unit of a wider stage is several neurons.
    width = setting.steps if setting.counts_heads else math.gcd(*read_sizes)
    if width % setting.steps or any(m.size % width for layer in layers.values() for m in layer):
        return []
    step = width // setting.steps  # More than 1 where the config states a ratio.
    widths = (*accepted_steps, width) if setting.counts_heads else range(step, width + 1, step)
    attributes = probe.following_attributes(setting, accepted_steps[-1])
    return [
        Candidate(
            members,
            width,
            tuple((path, name) for path, name in attributes if is_within(path, parent)),
            setting.counts_heads,
            setting,
            tuple(widths) if len(widths) < width else None,
        )
        for parent, members in layers.items()
    ]


def _by_layer(members: Sequence[Member]) -> dict[str, list[Member]]:
    """Gather members under the smallest module around each reader that also holds a producer."""
    producers = [member.path for member in members if member.part == "produces"]
    layers: dict[str, list[Member]] = {}
    for reader in (member for member in members if member.part == "reads"):
        parent = reader.path
        while parent and not any(is_within(path, parent) for path in producers):
            parent = parent.rpartition(".")[0]
        layers[parent] = [member for member in members if is_within(member.path, parent)]
    # A tensor that is in no layer, or in two, or has two such axes, belongs to a width
    # that the layers share, such as the hidden size.
    gathered = sorted(member.path for layer in layers.values() for member in layer)
    is_partition = gathered == sorted({member.path for member in members})
    return layers if producers and is_partition else {}
