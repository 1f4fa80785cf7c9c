"""Residual layers: the parts of a model that `drop_layers` can remove whole."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ResidualLayer:
    """A transformer layer, or a block with an identity skip. Dropping it passes its input on."""

    name: str
    tensors: frozenset[str]
    """The stored names of the tensors that go with it."""
    obstacle: str | None = None
    """Why it cannot be dropped."""
