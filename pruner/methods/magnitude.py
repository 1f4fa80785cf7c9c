"""Magnitude pruning: removes the blocks whose weights are smallest."""

from collections.abc import Callable, Mapping
from typing import Any

from numpy.typing import NDArray

from pruner.masks.arrays import as_tensor
from pruner.masks.targets import (
    allocate_by_magnitude,
    prune_by_magnitude,
    select_by_importance,
    weights_by_shape,
)
from pruner.methods.calibration.layerwise import Choice, Layer, prune_layerwise
from pruner.methods.context import CalibrationContext, Context, Read
from pruner.methods.edits import BlockMask, Edits
from pruner.methods.outcome import KernelResult, Outcome
from pruner.ops.dispatch import expecting
from pruner.recipes.plan import Plan
from pruner.reporting.build import describe
from pruner.reporting.report import TensorReport


def prune(context: Context[Plan]) -> Outcome:
    """Choose the mask of every tensor in the plan.

    Calibration samples do not change the masks. They only add each layer's error to the report.
    """
    sparsities = allocate_by_magnitude(context.plan, context.read)
    if isinstance(context, CalibrationContext):
        return prune_layerwise(context, sparsities, _choose)
    masks, kernels, totals = {}, {}, weights_by_shape(context.plan)
    for name, target in context.plan.targets.items():
        weights = context.tensor(name)
        with expecting(totals[target.info.shape]):
            kept, threshold = select_by_importance(target, weights, sparsities.get(name))
        masks[name] = BlockMask(kept, target.grid)
        kernels[name] = KernelResult("magnitude", threshold)
    return Outcome(context, Edits(masks), kernels)


def _choose(layer: Layer) -> Choice:
    return Choice("magnitude", *layer.select(layer.kernel))


class StreamingMagnitudePruning:
    """Prunes each tensor as it is asked for and keeps no mask, so a checkpoint of any size fits.

    `sparsities` is the result of allocation. `on_pruned` gets the name of each finished tensor.
    """

    def __init__(
        self,
        plan: Plan,
        read: Read,
        sparsities: Mapping[str, Any],
        on_pruned: Callable[[str], None] | None = None,
    ) -> None:
        self.rows: dict[str, TensorReport] = {}
        """The report's row for each target that has been pruned so far."""
        self._plan, self._read = plan, read
        self._sparsities, self._on_pruned = sparsities, on_pruned
        self._weights_by_shape = weights_by_shape(plan)

    def pruned(self, name: str) -> NDArray[Any]:
        """Return the pruned values of a target, or of a stored average that takes its mask."""
        target = self._plan.targets[self._plan.followers.get(name, name)]
        weights = as_tensor(self._read(target.name))
        sparsity = self._sparsities.get(target.name)
        follower = None if name == target.name else as_tensor(self._read(name))
        with expecting(self._weights_by_shape[target.info.shape]):
            values, kept, threshold = prune_by_magnitude(target, weights, sparsity, follower)
        self.rows[target.name] = describe(target, kept, threshold=threshold, method="magnitude")
        if self._on_pruned:
            self._on_pruned(name)
        return values
