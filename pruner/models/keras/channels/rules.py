"""What a rule is: a function that says how channels pass through one kind of layer or op."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import keras
import numpy as np

from pruner.models.keras.channels.ledger import Axis, Ledger
from pruner.weights.groups import Part

Axes = tuple[Axis, ...]
"""What is known of a tensor: the channels along each of its axes."""

Size = Axis | int | None
Setting = Size | tuple[Size, ...]
"""A value in a config. Each axis in it stands for the number of its indices that stay."""


@dataclass(frozen=True)
class Traced:
    """Stands in for a tensor of the graph, so that structures of arguments keep it in one piece."""

    axes: Axes


@dataclass
class Call:
    """One use of a layer or op, and the words in which its rule describes it."""

    layer: Any
    name: str
    arguments: dict[str, Any]
    """By the names, and in the order, that its `call` method gives them."""
    output_shape: tuple[int | None, ...]
    """Of the first output."""
    weights: dict[str, tuple[str, tuple[int, ...]]]
    """The full name and the shape of each weight, by a short name such as `query/kernel`."""
    ledger: Ledger
    settings: dict[str, Setting]
    described: set[str] = field(default_factory=set)
    """The weights that the rule has spoken of."""

    @property
    def input(self) -> Axes:
        return self._axes_of(next(iter(self.arguments.values())))

    @property
    def inputs(self) -> list[Axes]:
        """For a first argument that is a list of tensors."""
        return [self._axes_of(value) for value in next(iter(self.arguments.values()))]

    @property
    def channel_axis(self) -> int:
        data_format = getattr(self.layer, "data_format", "channels_last")
        return 1 if (data_format or keras.config.image_data_format()) == "channels_first" else -1

    def argument(self, name: str) -> Axes:
        """A scalar has no axes, and neither has an argument that was not given."""
        return self._axes_of(self.arguments.get(name))

    def fixed(self, size: int | None) -> Axis:
        return self.ledger.fixed(size, f"it is tied to an axis whose size '{self.name}' sets")

    def fixed_output(self) -> Axes:
        return tuple(map(self.fixed, self.output_shape))

    def produces(self, weight: str, axis: int, channels: Axis | None = None) -> Axis:
        """This axis of the weight makes channels: new ones, unless they are given."""
        if channels is None:
            channels = self.ledger.new(self.weights[weight][1][axis], self.name)
        self._place(weight, axis, "produces", channels)
        return channels

    def reads(self, weight: str, axis: int, channels: Axis) -> None:
        """This axis of the weight mixes the channels, so that they end here."""
        self._place(weight, axis, "reads", channels)

    def carries(self, weight: str, axis: int, channels: Axis) -> None:
        """This axis of the weight, if the layer has it, acts on each channel by itself."""
        if weight in self.weights:
            self._place(weight, axis, "carries", channels)

    def broadcasts(self, weight: str, axes: Sequence[Axis]) -> None:
        """The weight, if the layer has it, is broadcast against a tensor with these axes."""
        if weight in self.weights:
            self.described.add(weight)
            shape = self.weights[weight][1]
            for axis in range(-len(shape), 0):
                if shape[axis] > 1 or len(axes[axis]) == 1:
                    self.carries(weight, axis, axes[axis])

    def states(self, **settings: Setting) -> None:
        """These keys of the layer's config count these channels."""
        for key, setting in settings.items():
            self.settings.setdefault(key, setting)
            for position, size in enumerate(setting if isinstance(setting, tuple) else [setting]):
                if isinstance(size, np.ndarray):
                    self.ledger.share((id(self.layer), key, position), size)

    def join(self, *axes: Axis) -> Axis:
        return self.ledger.join(*axes)

    def keep_whole(self, axes: Iterable[Axis], because: str) -> None:
        """`because` goes on from the layer's name, as in "normalises over it"."""
        for axis in axes:
            self.ledger.keep_whole(axis, f"'{self.name}' {because}")

    def only(self, axis: int, channels: Axis) -> Axes:
        """An output with these channels on one axis. The other axes are positions, and fixed."""
        self.keep_whole(without(self.input, axis), "treats it as positions and not as channels")
        return replaced(self.fixed_output(), axis, channels)

    def _axes_of(self, value: Any) -> Axes:
        if isinstance(value, Traced):
            return value.axes
        reason = f"'{self.name}' combines it with a constant of the same width"
        return tuple(self.ledger.fixed(size, reason) for size in np.shape(value))

    def _place(self, weight: str, axis: int, part: Part, channels: Axis) -> None:
        tensor, shape = self.weights[weight]
        self.described.add(weight)
        self.ledger.place(tensor, axis % len(shape), part, channels)


class NotUnderstoodError(Exception):
    """Raised by a rule for a use that it does not cover. The text goes on from the layer's name."""


Rule = Callable[[Call], Axes | list[Axes]]
RULES: dict[str, Rule] = {}


def rule(layers: str = "", *, ops: str = "") -> Callable[[Rule], Rule]:
    """Register a rule for stock layers and ops, by their class names with spaces between them."""

    def register(function: Rule) -> Rule:
        names = [*layers.split(), *(f"ops.{name}" for name in ops.split())]
        RULES.update(dict.fromkeys(names, function))
        return function

    return register


def in_1d_to_3d(*patterns: str) -> str:
    """`Conv{}` gives `Conv1D Conv2D Conv3D`."""
    return " ".join(pattern.format(f"{rank}D") for pattern in patterns for rank in (1, 2, 3))


def positions(axis: int | Sequence[int] | None, rank: int) -> list[int]:
    """The axes that an `axis` argument means, counted from the front. None means all."""
    return list(range(rank)) if axis is None else sorted((np.ravel(axis) % rank).tolist())


def without(axes: Axes, axis: int | Sequence[int] | None) -> Axes:
    dropped = positions(axis, len(axes))
    return tuple(each for position, each in enumerate(axes) if position not in dropped)


def replaced(axes: Axes, axis: int, channels: Axis) -> Axes:
    position = axis % len(axes)
    return (*axes[:position], channels, *axes[position + 1 :])
