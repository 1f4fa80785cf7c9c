"""Residual layers: the parts of a model that `drop_layers` can remove whole."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ResidualLayer:
    """A transformer layer, or a block with an identity skip. If dropped, it is the identity."""

    name: str
    tensors: frozenset[str]
    """The stored names of the tensors that are removed with it."""
    obstacle: str | None = None
    """Why it cannot be dropped."""
