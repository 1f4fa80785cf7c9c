"""The keys of a recipe that say what the result must reach, and how to train toward it."""

from typing import Any, Self

from pydantic import Field, field_validator, model_validator

from pruner.recipes.options import Integer, Share, Threshold
from pruner.recipes.validation import StrictModel


class Goal(StrictModel):
    """What `auto` searches for. With a fixed amount, a result that misses it is an error."""

    speedup: Threshold | None = Field(default=None, gt=1)
    """How many times as fast the shrunk model must be, on this machine and these samples."""
    max_drop: Share | None = None
    """The most that the comparison's metric may worsen: 0.01 or 1%."""

    @field_validator("speedup", mode="before")
    @classmethod
    def _may_end_in_x(cls, given: Any) -> Any:
        if isinstance(given, str) and "%" in given:
            raise ValueError("give a ratio, such as 1.3 for 30% faster")
        return given.strip().rstrip("xX×") if isinstance(given, str) else given

    @model_validator(mode="after")
    def _not_empty(self) -> Self:
        if self.speedup is None and self.max_drop is None:
            raise ValueError("give a speedup, a max_drop or both")
        if self.max_drop == 1:
            raise ValueError("a max_drop of 1 would allow anything; write 1% or 0.01")
        return self


class Recover(StrictModel):
    """Trains the kept weights to match the dense model on the calibration data."""

    epochs: Integer = Field(default=1, ge=1)
    """Passes over the samples."""
    minutes: Threshold | None = Field(default=None, gt=0)
    """The most time to spend."""

    @model_validator(mode="before")
    @classmethod
    def _true_means_the_defaults(cls, given: Any) -> Any:
        return {} if given is True else given
