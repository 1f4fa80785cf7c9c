"""Finds which of a tensor's rows belong to padding."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Literal

import torch

from pruner.errors import PrunerError
from pruner.models.linear import Convolution, LinearForm
from pruner.models.transformers.feeding import Arguments
from pruner.models.transformers.tracing import Value

MASKS = ("attention_mask", "decoder_attention_mask")


@dataclass(frozen=True)
class Rows:
    """How the leading axes of a site's input line up with a mask of `[samples, tokens]`."""

    mask: str | None = None
    """The name of that mask, or None if every row counts."""
    order: Literal["samples", "tokens", "flat"] = "samples"
    """Which axis comes first, unless they are merged."""

    def real(self, x: torch.Tensor, arguments: Arguments) -> torch.Tensor:
        """A copy of `x` without its padding."""
        if self.mask not in arguments:
            return x.clone(memory_format=torch.contiguous_format)
        mask = self.lined_up(arguments[self.mask])
        if x.shape[: mask.ndim] != mask.shape:
            raise PrunerError("the model lays out its tokens in a way that changes between batches")
        return x[mask.bool()]

    def lined_up(self, mask: torch.Tensor) -> torch.Tensor:
        return {"samples": mask, "tokens": mask.mT, "flat": mask.flatten()}[self.order]


def rows_of(
    value: Value, form: LinearForm, arguments: Arguments, padded: Collection[str]
) -> Rows | None:
    """None if the input may hold padding that cannot be found. `padded` names masks with any."""
    name = MASKS["decoder_input_ids" in value.sources]
    if name not in padded or not value.sources - {"pixel_values", "pixel_mask"}:
        return Rows()
    leading, mask = value.shape[:-1], arguments[name]
    if isinstance(form, Convolution):
        return None
    for rows in (Rows(name, "samples"), Rows(name, "tokens"), Rows(name, "flat")):
        shape = tuple(rows.lined_up(mask).shape)
        if leading[: len(shape)] == shape:
            return rows
    is_pooled = leading in ((len(mask),), (len(mask), 1))
    return Rows() if is_pooled else None
