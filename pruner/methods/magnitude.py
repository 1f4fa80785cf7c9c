"""Carries out a plan by magnitude, holding one tensor at a time."""

from collections.abc import Callable, Mapping
from typing import Any

import tensorflow as tf
from numpy.typing import NDArray

from pruner.masks import allocate, score_blocks, select_blocks, threshold_of, zero_blocks
from pruner.masks.arrays import as_tensor, on_host
from pruner.masks.ranking import ScoresOf, survey_of
from pruner.recipes.plan import Plan, Target
from pruner.reporting.build import describe
from pruner.reporting.report import TensorReport

Read = Callable[[str], Any]


class MagnitudePruning:
    """One run over the tensors that `read` gives by name.

    Unless `shares` brings its result, global allocation reads each tensor a few times here.
    """

    def __init__(
        self,
        plan: Plan,
        read: Read,
        shares: Mapping[str, Any] | None = None,
        on_pruned: Callable[[str], None] | None = None,
    ) -> None:
        self.rows: dict[str, TensorReport] = {}
        self._plan, self._read, self._on_pruned = plan, read, on_pruned
        self._shares = allocate(plan, survey_of(scores_from(read))) if shares is None else shares

    def pruned(self, name: str) -> NDArray[Any]:
        """Return the new values of a target or a follower, as a read-only array."""
        target = self._plan.targets[self._plan.followers.get(name, name)]
        weights = as_tensor(self._read(target.name))
        kept = self.select(target, weights)
        if name != target.name:
            weights = as_tensor(self._read(name))
        values = on_host(zero_blocks(kept, weights, target.grid))
        if self._on_pruned:
            self._on_pruned(name)
        return values

    def select(self, target: Target, weights: tf.Tensor) -> tf.Tensor:
        """Choose the blocks to keep, and note the choice in `rows`."""
        kept, threshold = select_by_size(target, weights, self._shares.get(target.name))
        row = describe(target, on_host(kept), threshold=threshold, method="magnitude")
        self.rows[target.name] = row
        return kept


def select_by_size(target: Target, sizes: tf.Tensor, share: Any) -> tuple[tf.Tensor, float | None]:
    """The kept blocks, and the lowest score among them."""
    scores = score_target(target, sizes)
    kept = select_blocks(scores, target.options, share)
    return kept, threshold_of(scores, kept)


def score_target(target: Target, weights: tf.Tensor) -> tf.Tensor:
    return score_blocks(weights, target.grid, target.options.pooling, target.name)


def scores_from(read: Read) -> ScoresOf:
    return lambda target: score_target(target, as_tensor(read(target.name)))
