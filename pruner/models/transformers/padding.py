"""Finds the rows of a layer's input that belong to padding tokens."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Literal, get_args

import torch

from pruner.errors import PrunerError
from pruner.models.linear import Convolution, LinearForm
from pruner.models.transformers.arguments import Arguments
from pruner.models.transformers.tracing import TracedTensor

MASKS = ("attention_mask", "decoder_attention_mask")
Order = Literal["samples", "tokens", "flat"]


@dataclass(frozen=True)
class TokenLayout:
    """How the leading axes of a layer's input line up with a mask of `[samples, tokens]`."""

    mask: str | None = None
    """The name of that mask, or None if every row counts."""
    order: Order = "samples"
    """Which axis comes first, or "flat" if samples and tokens are merged into one axis."""

    def real(self, x: torch.Tensor, arguments: Arguments) -> torch.Tensor:
        """Return a copy of `x` without padding. With a mask, its real tokens lie along one axis."""
        if self.mask not in arguments:
            return x.clone(memory_format=torch.contiguous_format)
        mask = self.lined_up(arguments[self.mask])
        if x.shape[: mask.ndim] != mask.shape:
            raise PrunerError("the model lays out its tokens in a way that changes between batches")
        return x[mask.bool()]

    def lined_up(self, mask: torch.Tensor) -> torch.Tensor:
        """Rearrange a mask of `[samples, tokens]` to match the leading axes of the input."""
        return {"samples": mask, "tokens": mask.mT, "flat": mask.flatten()}[self.order]


def token_layout(
    value: TracedTensor, form: LinearForm, arguments: Arguments, padded: Collection[str]
) -> TokenLayout | None:
    """Return the layout of a layer's input, or None if it may hold padding in unknown rows.

    `padded` names the attention masks that mark padding in at least one batch.
    """
    name = MASKS["decoder_input_ids" in value.sources]
    if name not in padded or not value.sources - {"pixel_values", "pixel_mask"}:
        return TokenLayout()
    leading, mask = value.shape[:-1], arguments[name]
    if isinstance(form, Convolution):
        return None
    for order in get_args(Order):
        layout = TokenLayout(name, order)
        shape = tuple(layout.lined_up(mask).shape)
        if leading[: len(shape)] == shape:
            return layout
    is_pooled = leading in ((len(mask),), (len(mask), 1))
    return TokenLayout() if is_pooled else None
