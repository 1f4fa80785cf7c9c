"""The keys of a recipe that say what the result must reach, and how to train toward it."""

import re
from collections.abc import Callable
from typing import Any, Self

from pydantic import ByteSize, Field, field_validator, model_validator

from pruner.recipes.options import Integer, Share, Threshold
from pruner.recipes.validation import StrictModel, shorten

_SIZE = re.compile(r"\s*\d*\.?\d+\s*(([kmgt]i?)?b)?\s*", re.IGNORECASE)


class Goal(StrictModel):
    """What `auto` searches for. With a fixed amount, a result that misses it is an error."""

    speedup: Threshold | None = Field(default=None, gt=1)
    """How many times as fast the model must be, here and on these samples.

    An exported file is measured against the dense model exported in the same way.
    """
    max_drop: Share | None = None
    """The most that the comparison's metric may worsen: 0.01 or 1%."""
    max_size: ByteSize | None = None
    """The most that the written output may hold: bytes, or a size such as 100kB or 1.5MiB."""

    @property
    def needs_samples(self) -> bool:
        return self.speedup is not None or self.max_drop is not None

    @field_validator("max_size", mode="wrap")
    @classmethod
    def _is_a_size(cls, given: Any, read: Callable[[Any], ByteSize | None]) -> ByteSize | None:
        # Pydantic would read the start of "1,5 MB" or of "100kB each", and ignore the rest.
        if isinstance(given, bool) or (isinstance(given, str) and not _SIZE.fullmatch(given)):
            raise ValueError(f"expected a size such as 100kB or 1.5MiB, got {shorten(given)}")
        if (size := read(given)) == 0:
            raise ValueError("must be above 0")
        return size

    @field_validator("speedup", mode="before")
    @classmethod
    def _may_end_in_x(cls, given: Any) -> Any:
        if isinstance(given, str) and "%" in given:
            raise ValueError("give a ratio, such as 1.3 for 30% faster")
        return given.strip().rstrip("xX×") if isinstance(given, str) else given

    @model_validator(mode="after")
    def _not_empty(self) -> Self:
        if not (self.needs_samples or self.max_size):
            raise ValueError("give a speedup, a max_drop, a max_size, or several of them")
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
