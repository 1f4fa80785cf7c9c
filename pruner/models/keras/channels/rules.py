"""Defines rules. A rule is a function that says how channels pass through one kind of layer or op.

It takes a `LayerCall`, records through its methods what the layer does with the channels, and
returns the channels along each axis of the output.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import keras
import numpy as np

from pruner.models.keras.channels.dependencies import Axis, ChannelDependencies
from pruner.weights.groups import Part

Axes = tuple[Axis, ...]
"""The channels along each axis of a tensor."""

ConfigSize = Axis | int | None
ConfigValue = ConfigSize | tuple[ConfigSize, ...]
"""A value in a layer's config. In the cut layer, each axis in it becomes its new length."""


@dataclass(frozen=True)
class TensorChannels:
    """The channels of one tensor. Unlike a plain tuple, this is a leaf of nested arguments."""

    axes: Axes


@dataclass
class LayerCall:
    """One call of a layer or op, with the methods through which its rule describes it."""

    layer: Any
    name: str
    arguments: dict[str, Any]
    """By parameter name, in the order of the layer's `call` method."""
    output_shape: tuple[int | None, ...]
    """The shape of the first output."""
    weights: dict[str, tuple[str, tuple[int, ...]]]
    """The full name and the shape of each weight, by a short name such as `query/kernel`."""
    dependencies: ChannelDependencies
    config_values: dict[str, ConfigValue]
    described: set[str] = field(default_factory=set)
    """The short names of the weights that the rule has described."""

    @property
    def input(self) -> Axes:
        """The channels of the first argument."""
        return self._axes_of(next(iter(self.arguments.values())))

    @property
    def inputs(self) -> list[Axes]:
        """The channels of each tensor, where the first argument is a list of them."""
        return [self._axes_of(value) for value in next(iter(self.arguments.values()))]

    @property
    def channel_axis(self) -> int:
        data_format = getattr(self.layer, "data_format", "channels_last")
        return 1 if (data_format or keras.config.image_data_format()) == "channels_first" else -1

    def argument(self, name: str) -> Axes:
        """Return the channels of an argument. A scalar or a missing argument has no axes."""
        return self._axes_of(self.arguments.get(name))

    def tensors(self, name: str) -> list[Axes]:
        """Return the channels of each tensor in an argument, which may be a list or missing."""
        return [self._axes_of(value) for value in keras.tree.flatten(self.arguments.get(name))]

    def fixed(self, size: int | None) -> Axis:
        """Create an output axis that cannot be cut."""
        return self.dependencies.fixed(size, f"it is tied to an axis whose size '{self.name}' sets")

    def fixed_output(self) -> Axes:
        return tuple(map(self.fixed, self.output_shape))

    def produces(self, weight: str, axis: int, channels: Axis | None = None) -> Axis:
        """Record that this axis of the weight computes channels: new ones, or those given."""
        if channels is None:
            channels = self.dependencies.new(self.weights[weight][1][axis], self.name)
        self._place(weight, axis, "produces", channels)
        return channels

    def reads(self, weight: str, axis: int, channels: Axis) -> None:
        """Record that the layer sums over these channels, along this axis of the weight."""
        self._place(weight, axis, "reads", channels)

    def carries(self, weight: str, axis: int, channels: Axis) -> None:
        """Record that this axis of the weight, if there is one, acts on each channel alone."""
        if weight in self.weights:
            self._place(weight, axis, "carries", channels)

    def broadcasts(self, weight: str, axes: Sequence[Axis]) -> None:
        """Record that the weight, if there is one, is broadcast against a tensor with `axes`."""
        if weight in self.weights:
            self.described.add(weight)
            shape = self.weights[weight][1]
            for axis in range(-len(shape), 0):
                if shape[axis] > 1 or len(axes[axis]) == 1:
                    self.carries(weight, axis, axes[axis])

    def keeps_size(self, *weights: str) -> None:
        """Record that no channel lies in these weights, so that they are never cut."""
        self.described.update(weights)

    def counts_in_config(self, **config_values: ConfigValue) -> None:
        """Record that these keys of the layer's config hold the numbers of these channels."""
        for key, config_value in config_values.items():
            self.config_values.setdefault(key, config_value)
            for position, size in enumerate(
                config_value if isinstance(config_value, tuple) else [config_value]
            ):
                if isinstance(size, np.ndarray):
                    self.dependencies.share((id(self.layer), key, position), size)

    def join(self, *axes: Axis) -> Axis:
        return self.dependencies.join(*axes)

    def keep_whole(self, axes: Iterable[Axis], reason: str) -> None:
        """Forbid cutting these axes. `reason` follows the layer's name, as "sums over it" does."""
        for axis in axes:
            self.dependencies.keep_whole(axis, f"'{self.name}' {reason}")

    def output_with_channels(self, axis: int, channels: Axis) -> Axes:
        """Return an output with `channels` on one axis. Its other axes are fixed positions."""
        self.keep_whole(without(self.input, axis), "treats it as positions and not as channels")
        return replaced(self.fixed_output(), axis, channels)

    def _axes_of(self, value: Any) -> Axes:
        if isinstance(value, TensorChannels):
            return value.axes
        reason = f"'{self.name}' combines it with a constant of the same width"
        return tuple(self.dependencies.fixed(size, reason) for size in np.shape(value))

    def _place(self, weight: str, axis: int, part: Part, channels: Axis) -> None:
        tensor, shape = self.weights[weight]
        self.described.add(weight)
        self.dependencies.place(tensor, axis % len(shape), part, channels)


class NotUnderstoodError(Exception):
    """Raised by a rule for a call that it does not cover. The text follows the layer's name."""


Rule = Callable[[LayerCall], Axes | list[Axes]]
RULES: dict[str, Rule] = {}


def rule(layers: str = "", *, ops: str = "") -> Callable[[Rule], Rule]:
    """Register a rule for built-in layers and ops, given as class names between spaces."""

    def register(function: Rule) -> Rule:
        names = [*layers.split(), *(f"ops.{name}" for name in ops.split())]
        RULES.update(dict.fromkeys(names, function))
        return function

    return register


def in_1d_to_3d(*patterns: str) -> str:
    """Expand patterns of class names: `Conv{}` gives `Conv1D Conv2D Conv3D`."""
    return " ".join(pattern.format(f"{rank}D") for pattern in patterns for rank in (1, 2, 3))


def positions(axis: int | Sequence[int] | None, rank: int) -> list[int]:
    """Return the axes that an `axis` argument means, counted from the front. None means all."""
    return list(range(rank)) if axis is None else sorted((np.ravel(axis) % rank).tolist())


def without(axes: Axes, axis: int | Sequence[int] | None) -> Axes:
    dropped = positions(axis, len(axes))
    return tuple(each for position, each in enumerate(axes) if position not in dropped)


def replaced(axes: Axes, axis: int, channels: Axis) -> Axes:
    position = axis % len(axes)
    return (*axes[:position], channels, *axes[position + 1 :])
