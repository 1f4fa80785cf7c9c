"""Finds the least pruning that is fast enough and small enough, without calibrating any model.

Speed and size depend only on a model's shapes and masks. So a few uncalibrated models are measured
in the form that will be delivered, and the steps between them are interpolated.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

from pruner.methods.outcome import Outcome
from pruner.methods.search.space import SearchSpace

_TOLERANCE = 0.04
"""A step whose measurement is within this share of its limit is not refined further."""


@dataclass
class Limit:
    """An upper bound on a quantity that pruning lowers: relative time, or size in bytes."""

    required: float
    aim: float
    """A little below `required`, so that the final model meets it as well."""
    measure: Callable[[Outcome], float]
    tries: int
    """How many models may be measured between the dense one and the smallest."""
    out_of_reach: Callable[[float], str]
    """Words the error, given the smallest model's value."""
    of_dense: float | None = None
    """The dense model's value, if that is known without measuring."""


@dataclass
class LimitSearch:
    """The measurements of one limit in one search space."""

    limit: Limit
    space: SearchSpace
    smallest: float = field(init=False)
    _known: dict[int, float] = field(default_factory=dict, init=False)

    def __post_init__(self) -> None:
        self.smallest = self.limit.measure(self.space.uncalibrated(None))

    @property
    def is_in_reach(self) -> bool:
        return self.smallest <= self.limit.required

    def first_step(self) -> int:
        """Return the step with the least pruning that is within the limit's aim."""
        path = self.space.path
        if not self._known:
            self._known[path.last_step] = self.smallest
            self._known[0] = self._measure(0) if path.last_step else self.smallest
        aim, tries = self.limit.aim, self.limit.tries
        return path.first_step_within(aim, self._measure, self._known, tries, _TOLERANCE)

    def estimate(self, step: int) -> float:
        """Interpolate the quantity at `step` between the models that were measured."""
        return self.space.path.interpolate(self._known, step)

    def correct(self, step: int, value: float) -> None:
        """Record that the final model missed the limit with `value`.

        The measurements between the two ends of the path are discarded, since they led to that
        miss, and the aim is lowered by the error of the estimate.
        """
        error = max(value / self.estimate(step), 1)
        self._known = {
            at: known for at, known in self._known.items() if at in (0, max(self._known))
        }
        self._known[step] = value
        self.limit.aim = min(self.limit.aim, self.limit.required / error)

    def _measure(self, step: int) -> float:
        outcome = self.space.uncalibrated(step)
        is_dense = not (outcome.edits.changed or outcome.edits.changes_shapes)
        return (is_dense and self.limit.of_dense) or self.limit.measure(outcome)
