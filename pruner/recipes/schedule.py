"""When, and how fast, training reaches the recipe's sparsity."""

from collections.abc import Mapping
from typing import Any, Self

from pydantic import Field, model_validator

from pruner.recipes.options import Integer, Share, Threshold
from pruner.recipes.validation import StrictModel

LAST_STEP = 2**53  # float64 counts exactly up to here
USUAL_FREQUENCY = 100


class Schedule(StrictModel):
    """A ramp: s = final + (initial − final)(1 − progress)^power. A step is one batch."""

    begin_step: Integer | None = Field(default=None, ge=0, le=LAST_STEP)
    """The number of steps before the first mask update: 0, unless it is fitted to the run."""
    end_step: Integer | None = Field(default=None, ge=0, le=LAST_STEP)
    """The last update, which reaches the final sparsity. The callback can fit it to the run."""
    frequency: Integer | None = Field(default=None, ge=1, le=LAST_STEP)
    """The number of steps between updates: 100, unless it is fitted to the run."""
    initial_sparsity: Share = 0.0
    """The sparsity of the first update."""
    power: Threshold = Field(default=3, gt=0)
    """1 is a straight line; a higher power prunes more at the start."""
    threshold_decay: Threshold = Field(default=0, lt=1)
    """d in threshold = d × previous + (1 − d) × new. The last update ignores it."""

    @model_validator(mode="before")
    @classmethod
    def _complete_if_fixed(cls, given: Any) -> Any:
        """Fill in the defaults if there is an end_step, since nothing is then fitted to the run."""
        if not isinstance(given, Mapping) or given.get("end_step") is None:
            return given
        defaults = {"begin_step": 0, "frequency": USUAL_FREQUENCY}
        return {**given, **{key: n for key, n in defaults.items() if given.get(key) is None}}

    @model_validator(mode="after")
    def _in_order(self) -> Self:
        if self.end_step is not None and self.end_step < (self.begin_step or 0):
            raise ValueError(
                f"end_step {self.end_step} is before begin_step {self.begin_step}; "
                "make them equal to prune in one shot"
            )
        return self
