"""Makes groups of the axes that follow a config value, and proves each by a trial cut."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.linalg import norm
from numpy.typing import NDArray

from pruner.errors import PrunerError
from pruner.models.transformers.config_widths import Axis, ConfigProbe, WidthSetting
from pruner.models.transformers.forms import linear_form, output_axis
from pruner.models.transformers.network import Network
from pruner.weights.groups import Cut, Group, Indices, KeptUnits, Part, removed_indices

Run = Callable[[Network], list[NDArray[Any]]]
"""Gives a network's outputs for one fixed batch."""

_NO_HEAD_SIZE = "the config cannot state fewer heads of the same size"
_CONVERTED = "transformers converts its tensors as it loads them"
_TRIAL_FAILED = "a trial cut did not give the outputs of the model with those units silenced"


@dataclass(frozen=True, eq=False, kw_only=True)
class StatedGroup(Group):
    stated_by: WidthSetting


class _Member(NamedTuple):
    """An axis that follows a setting."""

    path: str
    name: str
    axis: int
    size: int
    part: Part


def find_groups(network: Network, run: Run) -> list[Group]:
    probe, groups = ConfigProbe(network.spec), list[Group]()
    taken_keys, taken_axes = set[str](), set[Axis]()
    for setting in probe.candidates():
        if taken_keys & setting.values.keys():
            continue
        # Head counts must often divide another value, so each is tried.
        trials = range(1, setting.steps) if setting.counts_heads else [setting.steps - 1]
        followers = {steps: axes for steps in trials if (axes := probe.followers(setting, steps))}
        axes = next(iter(followers.values()), [])
        if taken_axes.intersection(axes):  # A head's size moves the same axes as their count.
            continue
        found = _groups_of(network, setting, axes, list(followers), run)
        if not found and setting.counts_heads and not axes:
            found = [Group(setting.name, setting.steps, (), _NO_HEAD_SIZE)]
        if found:
            groups += found
            taken_keys.update(setting.values)
            taken_axes.update(axes)
    if not groups:
        raise PrunerError(
            f"nothing can be cut: no value in the config of a {type(network.module).__name__} "
            "states an inner width alone. `sparsity` prunes blocks in any model"
        )
    return groups


def config_changes(kept: KeptUnits) -> dict[str, int]:
    changes: dict[str, int] = {}
    for group, units in kept.items():
        if isinstance(group, StatedGroup) and not units.all():
            changes |= group.stated_by.changes(Fraction(int(units.sum()), group.width))
    return changes


def cut_tensors(stored: Mapping[str, torch.Tensor], kept: KeptUnits) -> dict[str, torch.Tensor]:
    tensors = {}
    for name, axes in removed_indices(kept).items():
        array = stored[name].numpy()
        for axis, indices in axes.items():
            array = np.delete(array, indices, axis)
        tensors[name] = torch.from_numpy(np.ascontiguousarray(array))
    return tensors


def _groups_of(
    network: Network, setting: WidthSetting, axes: Sequence[Axis], steps: Sequence[int], run: Run
) -> list[Group]:
    """One for each layer, or none if the axes are not those of a width inside the layers."""
    if any(path not in network.name_of for path, _ in axes):
        return [Group(setting.name, setting.steps, (), _CONVERTED)]
    layers = _by_layer([_member(network, *axis) for axis in axes])
    read_sizes = {_read_size(members) for members in layers}
    if not layers or (len(read_sizes) > 1 and not setting.counts_heads):
        return []
    width = setting.steps if setting.counts_heads else read_sizes.pop()
    if width % setting.steps or any(
        member.size % width for members in layers for member in members
    ):
        return []
    step = width // setting.steps  # More than 1 where the config states a ratio.
    widths = (*steps, width) if setting.counts_heads else tuple(range(step, width + 1, step))

    # A fused kernel holds its parts one after another, or else unit by unit.
    is_fused = any(member.size > _read_size(members) for members in layers for member in members)
    for is_interleaved in (False, True) if is_fused else (False,):
        groups: list[Group] = [
            StatedGroup(
                next(member.name for member in members if member.part == "produces").removesuffix(
                    ".weight"
                ),
                width,
                _cuts(members, width, is_interleaved),
                setting=setting.name,
                widths=widths if len(widths) < width else None,
                stated_by=setting,
            )
            for members in layers
        ]
        if _survives_trial(network, groups, widths[-2], run):
            return groups
    return [replace(group, obstacle=_TRIAL_FAILED) for group in groups]


def _member(network: Network, path: str, axis: int) -> _Member:
    name, (home, _, attribute) = network.name_of[path], path.rpartition(".")
    form = linear_form(network.module.get_submodule(home))
    part: Part = "carries"
    if form and attribute == "weight" and form.groups == 1:
        part = "produces" if axis == output_axis(form) else "reads"
    return _Member(path, name, axis, network.stored[name].shape[axis], part)


def _by_layer(members: Sequence[_Member]) -> list[list[_Member]]:
    """Gather them under the smallest module around each reader that also holds a producer."""
    producers = [member.path for member in members if member.part == "produces"]
    layers: dict[str, list[_Member]] = {}
    for reader in (member for member in members if member.part == "reads"):
        home = reader.path
        while home and not any(path.startswith(f"{home}.") for path in producers):
            home = home.rpartition(".")[0]
        layers[home] = [
            member for member in members if not home or member.path.startswith(f"{home}.")
        ]
    # A tensor that is in no layer, or in two, or has two such axes, is part of a wider stream.
    gathered = sorted(member.path for layer in layers.values() for member in layer)
    is_partition = gathered == sorted({member.path for member in members})
    return list(layers.values()) if producers and is_partition else []


def _read_size(members: Sequence[_Member]) -> int:
    return max(member.size for member in members if member.part == "reads")


def _cuts(members: Sequence[_Member], width: int, is_interleaved: bool) -> tuple[Cut, ...]:
    def owners(size: int) -> Indices:
        part_size = size if is_interleaved else min(size, _read_size(members))
        return np.arange(size, dtype=np.intp) // (part_size // width) % width

    return tuple(
        Cut(member.name, member.axis, member.part, owners(member.size)) for member in members
    )


def _survives_trial(network: Network, groups: Sequence[Group], width: int, run: Run) -> bool:
    """Cut other units from each layer, and compare with the model in which nothing reads them."""
    full = groups[0].width
    if groups[0].widths is None:
        width = max(1, full * 2 // 3)
    units = np.random.default_rng(0).permutation(full) < width
    kept = {group: np.roll(units, index) for index, group in enumerate(groups)}
    dense, silenced = run(network), run(network.changed(_silenced(network.stored, kept)))
    try:
        cut = run(network.changed(cut_tensors(network.stored, kept), config_changes(kept)))
    except PrunerError:
        return False
    return all(
        actual.shape == expected.shape
        # Beyond rounding, it must be far less than what the loss of the units does.
        and norm(actual - expected) <= 1e-5 * norm(expected) + 1e-3 * norm(before - expected)
        for before, expected, actual in zip(dense, silenced, cut, strict=True)
    )


def _silenced(stored: Mapping[str, torch.Tensor], kept: KeptUnits) -> dict[str, torch.Tensor]:
    tensors: dict[str, torch.Tensor] = {}
    for name, axes in removed_indices(kept, ["reads"]).items():
        for axis, indices in axes.items():
            tensors[name] = tensors.get(name, stored[name]).index_fill(
                axis, torch.tensor(indices), 0
            )
    return tensors
