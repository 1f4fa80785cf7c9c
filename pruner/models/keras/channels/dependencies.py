"""Records which channels must be cut together, in which weights they lie, and which must stay.

A *unit* is a set of channels that can only be removed together, such as those that a residual sum
adds up. A *group* is a set of units that lie in the same weights, any of which may be removed.
"""

from collections import defaultdict
from collections.abc import Hashable, Mapping

import numpy as np
from numpy.typing import NDArray

from pruner.weights.groups import Cut, Group, Indices, Part

Axis = Indices
"""The channel at each index of a tensor's axis. It is empty if the size is not known.

A channel that a kernel computes has a number from 0 up. All other indices, such as pixels or the
features of an input, are *fixed*. They hold a negative number, which identifies the reason.
"""


def has_channels(axis: Axis) -> bool:
    return bool((axis >= 0).any())


class ChannelDependencies:
    """A union-find over single channels. Channels that are joined make one unit."""

    def __init__(self) -> None:
        self._parents: list[int] = []
        self._producers: list[str] = []
        self._reasons: list[str] = []
        self._obstacles: list[tuple[Axis, str]] = []
        self._whole_tensors: dict[str, str] = {}
        self._slices: dict[tuple[str, int], tuple[Part, Axis]] = {}
        self._shared: dict[Hashable, Axis] = {}

    def new(self, size: int, producer: str) -> Axis:
        """Create `size` channels, which the layer named `producer` computes."""
        channels = np.arange(len(self._parents), len(self._parents) + size)
        self._parents += channels.tolist()
        self._producers += [producer] * size
        return channels

    def fixed(self, size: int | None, reason: str) -> Axis:
        """Create an axis that is never cut. Channels joined to it stay whole, for `reason`."""
        self._reasons.append(reason)
        return np.broadcast_to(np.intp(-len(self._reasons)), size or 0)

    def join(self, first: Axis, *others: Axis) -> Axis:
        """Record that the channels at the same index of these axes stay or go together."""
        for other in others:
            if len(other) != len(first):
                self.keep_whole(np.append(first, other), "it is tied to an axis of unknown size")
                continue
            for marks, channels in (first, other), (other, first):
                for mark in np.unique(marks[(marks < 0) & (channels >= 0)]):
                    self.keep_whole(channels[marks == mark], self._reasons[-mark - 1])
            differ = (first >= 0) & (other >= 0) & (first != other)
            for pair in set(zip(first[differ].tolist(), other[differ].tolist(), strict=True)):
                earlier, later = sorted(map(self._root, pair))
                self._parents[later] = earlier
        return first

    def share(self, place: Hashable, axis: Axis) -> None:
        """Join `axis` to every other that is given for `place`, as by calls of a shared layer."""
        if place in self._shared:
            self.join(self._shared[place], axis)
        else:
            self._shared[place] = axis

    def place(self, tensor: str, axis: int, part: Part, channels: Axis) -> None:
        """Record that `channels` lie along this axis of a weight, which plays this `part`."""
        self.share((tensor, axis), channels)
        self._slices.setdefault((tensor, axis), (part, channels))

    def keep_whole(self, axis: Axis, reason: str) -> None:
        """Record that the channels of `axis` must not be cut."""
        if has_channels(axis):
            self._obstacles.append((axis[axis >= 0], reason))

    def keep_tensor_whole(self, tensor: str, reason: str) -> None:
        """Record that no channel that lies in this weight may be cut."""
        self._whole_tensors.setdefault(tensor, reason)

    def groups(self) -> list[Group]:
        """Group the units that lie in the same weights, and have the same obstacle or none."""
        units = self._units()
        places: dict[int, list[tuple[str, int]]] = defaultdict(list)
        for place, (_, channels) in self._slices.items():
            for unit in np.unique(units[channels[channels >= 0]]).tolist():
                places[unit].append(place)

        obstacles = self._first_obstacles(units)
        alike: dict[tuple[tuple[tuple[str, int], ...], str | None], list[int]] = defaultdict(list)
        for unit in sorted(places):
            alike[tuple(places[unit]), obstacles.get(unit)].append(unit)

        groups: dict[str, Group] = {}
        for (its_places, obstacle), members in alike.items():
            numbers = np.full(len(units), -1)
            numbers[members] = np.arange(len(members))
            cuts = []
            for tensor, axis in its_places:
                part, channels = self._slices[tensor, axis]
                owners = np.where(channels >= 0, numbers[units[channels.clip(0)]], -1)
                cuts.append(Cut(tensor, axis, part, owners))
            name = _unused_name(self._producers[members[0]], groups)
            groups[name] = Group(name, len(members), tuple(cuts), obstacle)
        return list(groups.values())

    def channels_in(self, slices: Mapping[str, Mapping[int, Indices]]) -> NDArray[np.bool_]:
        """Flag every channel that goes when `slices`, by weight and axis, are removed."""
        units = self._units()
        flagged = np.zeros(len(units), bool)
        for tensor, axes in slices.items():
            for axis, indices in axes.items():
                _, channels = self._slices[tensor, axis]
                flagged[units[channels[indices]]] = True
        return flagged[units]

    def _root(self, channel: int) -> int:
        while (parent := self._parents[channel]) != channel:
            self._parents[channel] = self._parents[parent]
            channel = parent
        return channel

    def _units(self) -> Indices:
        """Return the unit of each channel. A unit has the number of its earliest channel."""
        return np.array([self._root(channel) for channel in range(len(self._parents))], np.intp)

    def _first_obstacles(self, units: Indices) -> dict[int, str]:
        """For each unit that must stay, return the first reason that was recorded."""
        in_whole_tensors = [
            (channels[channels >= 0], self._whole_tensors[tensor])
            for (tensor, _), (_, channels) in self._slices.items()
            if tensor in self._whole_tensors
        ]
        first: dict[int, str] = {}
        for channels, reason in reversed(self._obstacles + in_whole_tensors):
            first.update(dict.fromkeys(np.unique(units[channels]).tolist(), reason))
        return first


def _unused_name(name: str, taken: Mapping[str, object]) -> str:
    """Number the groups that one layer produces: `dense`, `dense:2` and so on."""
    names = (name if n == 1 else f"{name}:{n}" for n in range(1, len(taken) + 2))
    return next(name for name in names if name not in taken)
