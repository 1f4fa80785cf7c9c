"""Carries out a plan by magnitude, holding one tensor at a time."""

import math
from collections.abc import Callable
from typing import Any

import tensorflow as tf
from numpy.typing import NDArray

from pruner.masks import allocate, lowest_kept, score_blocks, select_blocks, zero_blocks
from pruner.masks.arrays import as_tensor, on_host
from pruner.plan import Plan, Target
from pruner.report import Report, TensorReport
from pruner.reporting.build import describe, final_report


class MagnitudePruning:
    """One run over the tensors that `read` gives by name.

    Global allocation reads each tensor a few times here, before any is pruned.
    """

    def __init__(self, plan: Plan, read: Callable[[str], Any]) -> None:
        self._plan = plan
        self._read = read
        self._rows: dict[str, TensorReport] = {}
        self._shares = allocate(plan, lambda target: _score(target, as_tensor(read(target.name))))

    def pruned(self, name: str) -> NDArray[Any]:
        """Return the new values of a target or a follower, as a read-only array."""
        target = self._plan.targets[self._plan.followers.get(name, name)]
        weights = as_tensor(self._read(target.name))
        kept = self.select(target, weights)
        if name != target.name:
            weights = as_tensor(self._read(name))
        return on_host(zero_blocks(kept, weights, target.grid))

    def select(self, target: Target, weights: tf.Tensor) -> tf.Tensor:
        """Choose the blocks to keep, and note the choice for the report."""
        scores = _score(target, weights)
        kept = select_blocks(scores, target.options, self._shares.get(target.name))
        lowest = lowest_kept(scores, kept)
        threshold = lowest if math.isfinite(lowest) else None
        row = describe(target, on_host(kept), threshold=threshold, method="magnitude")
        self._rows[target.name] = row
        return kept

    def report(self) -> Report:
        """Call once every target is done. It is an error if nothing was removed."""
        return final_report(self._plan, self._rows)


def _score(target: Target, weights: tf.Tensor) -> tf.Tensor:
    return score_blocks(weights, target.grid, target.options.pooling, target.name)
