"""What the methods need from a model that can be run. Weights go by the names that rules match."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import tensorflow as tf

from pruner.models.linear import LinearForm
from pruner.models.spool import Spool


@dataclass(frozen=True)
class Site:
    """A kernel that the model applies as a matrix product."""

    kernel: str
    bias: str | None
    """A weight that adds one value to each output, in their order."""
    form: LinearForm


Stage = tuple[Site, ...]
"""Sites that multiply the same rows, as query, key and value do, and so share statistics."""


class Seen(NamedTuple):
    """What reaches a stage in one batch, without any padding."""

    inputs: Sequence[tf.Tensor]
    """One for each time that the stage is called."""
    skip: tf.Tensor | None = None
    """What the model adds to the output of the stage's only site, with the outputs last."""


class Walk(Protocol):
    """One pass from a model's inputs to its outputs, dense and pruned side by side."""

    @property
    def stages(self) -> Sequence[Stage]:
        """In the order in which the model reaches them."""

    @property
    def obstacles(self) -> Mapping[str, str]:
        """For each kernel that was asked for and is in no stage, the reason."""

    def observe(self, stage: Stage) -> Iterator[tuple[Seen, Seen]]:
        """Yield what `stage` sees of each batch, in the dense model and in the pruned one.

        Stages come in order, and the weights of all earlier ones are then final.
        """

    def substitute(self, name: str, values: tf.Tensor) -> None:
        """Give a weight other values in the pruned model. The real one keeps its own."""

    def close(self) -> None: ...


class Model(Protocol):
    @property
    def inputs(self) -> Any:
        """The name of each input, in the structure of a batch, or None if that is not declared."""

    def walk(self, kernels: Collection[str], batches: Spool) -> Walk:
        """Find the sites of `kernels`, and stand before the first of them."""
