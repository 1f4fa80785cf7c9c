"""When, and how fast, training reaches the recipe's sparsity."""

from pydantic import Field

from pruner.options import Integer, Share
from pruner.validation import StrictModel


class Schedule(StrictModel):
    """A ramp: s = final + (initial − final)(1 − progress)^power."""

    begin_step: Integer = Field(default=0, ge=0)
    end_step: Integer | None = Field(default=None, ge=0)
    frequency: Integer = Field(default=100, ge=1)
    initial_sparsity: Share = 0.0
    power: float = Field(default=3, gt=0)
    threshold_decay: float = Field(default=0, ge=0, lt=1)
