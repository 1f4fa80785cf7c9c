"""The two interfaces that a search works through: its choices, and the form of its result."""

from collections.abc import Sequence
from typing import Any, Protocol

from pruner.data.runnable import Runnable
from pruner.methods.outcome import Outcome
from pruner.methods.search.greedy_path import GreedyPath

NOT_WORTH_IT = "not worth its cost"
NO_EFFECT = "it has no effect on these samples, so its cost cannot be measured"


class SearchSpace(Protocol):
    """The models that a search can choose from, ordered along a path from dense to smallest.

    A step is a position on that path, and stands for one amount of pruning in every layer.
    """

    @property
    def path(self) -> GreedyPath:
        """The first use estimates each layer's costs, which takes a pass over the samples."""

    def uncalibrated(self, step: int | None) -> Outcome:
        """Return a cheap outcome with the speed and size of a step, but not its quality.

        None stands for the smallest model, and needs no estimate of the costs.
        """

    def calibrated(self, step: int) -> Outcome:
        """Prune to the amounts of a step by the recipe's own method, which is the slow part."""

    def rules(self, step: int) -> Sequence[dict[str, Any]]:
        """Return a recipe's `rules` that give the amounts of this step without a search."""


class Output(Protocol):
    """The form in which a run delivers its model: an exported file, or the model's own format."""

    @property
    def dense(self) -> Runnable:
        """The dense model in this form, which speed is measured against."""

    @property
    def timings(self) -> int:
        """How many shapes a search can afford to time, besides the smallest."""

    def runnable(self, outcome: Outcome) -> Runnable:
        """Return the pruned model as its user will run it."""

    def size(self, outcome: Outcome) -> int:
        """Return the size of the pruned model's files in bytes."""
