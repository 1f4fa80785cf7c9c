"""Removes the smallest blocks. Without samples, it holds one tensor at a time."""

import threading
from collections.abc import Callable, Collection, Mapping
from typing import Any

import tensorflow as tf
from numpy.typing import NDArray

from pruner.masks import zero_blocks
from pruner.masks.arrays import as_tensor, on_host
from pruner.masks.targets import allocate_by_magnitude, select_by_importance, weights_by_shape
from pruner.methods.calibration.layerwise import Choice, Layer, prune_layerwise
from pruner.methods.context import CalibrationContext, Context, Read
from pruner.methods.outcome import Outcome
from pruner.ops.dispatch import expecting
from pruner.recipes.plan import Plan, Target
from pruner.reporting.build import describe


def prune(context: Context) -> Outcome:
    if isinstance(context, CalibrationContext):  # The same masks, and each layer's error as well.
        return prune_layerwise(context, allocate_by_magnitude(context.plan, context.read), _choose)
    return MagnitudePruning(context.plan, context.read)


class MagnitudePruning(Outcome):
    """An outcome that chooses each mask when its tensor is asked for, and then forgets it.

    Unless `shares` brings its result, global allocation first reads each tensor a few times.
    """

    def __init__(
        self,
        plan: Plan,
        read: Read,
        shares: Mapping[str, Any] | None = None,
        on_pruned: Callable[[str], None] | None = None,
    ) -> None:
        super().__init__(plan, read)
        self._shares, self._on_pruned = shares, on_pruned
        self._allocating = threading.Lock()
        self._weights_by_shape = weights_by_shape(plan)

    @property
    def changed(self) -> Collection[str]:
        return self.plan.targets.keys()

    def pruned(self, name: str) -> NDArray[Any]:
        target = self.plan.targets[self.plan.followers.get(name, name)]
        weights = as_tensor(self.read(target.name))
        with expecting(self._weights_by_shape[target.info.shape]):
            kept = self.select(target, weights)
            if name != target.name:
                weights = as_tensor(self.read(name))
            values = on_host(zero_blocks(kept, weights, target.grid))
        if self._on_pruned:
            self._on_pruned(name)
        return values

    def settled(self) -> Outcome:
        outcome = Outcome(self.plan, self.read)
        for name, target in self.plan.targets.items():
            outcome.kept[name] = self.select(target, as_tensor(self.read(name)))
        outcome.rows, outcome.remarks = self.rows, self.remarks
        return outcome

    def select(self, target: Target, weights: tf.Tensor) -> tf.Tensor:
        """Choose the blocks to keep, and note the choice in `rows`."""
        with self._allocating:
            if self._shares is None:
                self._shares = allocate_by_magnitude(self.plan, self.read)
        kept, threshold = select_by_importance(target, weights, self._shares.get(target.name))
        row = describe(target, on_host(kept), threshold=threshold, method="magnitude")
        self.rows[target.name] = row
        return kept


def _choose(layer: Layer) -> Choice:
    return Choice("magnitude", *layer.select(layer.kernel))
