"""The changes that pruning makes to a model, held apart from the model until they are applied."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import tensorflow as tf

from pruner.masks import zero_blocks
from pruner.weights.groups import KeptUnits
from pruner.weights.layout import Grid
from pruner.weights.residual_layers import ResidualLayer


class BlockMask(NamedTuple):
    kept: tf.Tensor
    """True for each block that stays, in the shape of `grid`."""
    grid: Grid


@dataclass(frozen=True, eq=False)
class Edits:
    """Masks, new values, cuts and dropped layers, in the dense model's names and shapes."""

    masks: Mapping[str, BlockMask] = field(default_factory=dict)
    values: Mapping[str, tf.Tensor] = field(default_factory=dict)
    """Refitted weights at their full size. Their removed blocks are already zero."""
    kept_units: KeptUnits = field(default_factory=dict)
    """For each group of channels, neurons or heads that is cut, True for each unit that stays."""
    dropped: tuple[ResidualLayer, ...] = ()

    def then(self, later: "Edits") -> "Edits":
        """Chain two sets of edits. Where both change the same thing, the later one counts."""
        return Edits(
            {**self.masks, **later.masks},
            {**self.values, **later.values},
            {**self.kept_units, **later.kept_units},
            (*self.dropped, *later.dropped),
        )

    @property
    def changes_shapes(self) -> bool:
        return bool(self.kept_units or self.dropped)

    @property
    def dropped_names(self) -> list[str]:
        return [layer.name for layer in self.dropped]

    @property
    def changed(self) -> list[str]:
        """The names of the weights that are masked or refitted."""
        return list({**self.masks, **self.values})

    def updated(self, name: str, dense: tf.Tensor) -> tf.Tensor:
        """Return `dense` with the mask of the weight `name`, or that weight's refitted values.

        `dense` is the unpruned weight, or a moving average of it that the checkpoint stores.
        """
        if name in self.values:
            return tf.cast(self.values[name], dense.dtype)
        return zero_blocks(self.masks[name].kept, dense, self.masks[name].grid)
