"""What the methods need from a model that can be run. Weights go by the names that rules match."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Protocol, Self, runtime_checkable

import tensorflow as tf
from numpy.typing import NDArray

from pruner.data.disk_list import DiskList
from pruner.data.runnable import Inputs, Runnable
from pruner.formats.protocol import Checkpoint
from pruner.models.linear import LinearForm
from pruner.weights.groups import Group, KeptUnits

Values = Mapping[str, NDArray[Any]]
"""New values for some weights, in their stored shapes and types."""


@dataclass(frozen=True)
class LinearOp:
    """A kernel that the model applies as a matrix product."""

    kernel: str
    bias: str | None
    """A weight that adds one value to each output, in their order."""
    form: LinearForm
    parts: int = 1
    """The model splits its outputs into so many equal runs, as for a fused query, key and value."""


ParallelOps = tuple[LinearOp, ...]
"""Sites that multiply the same rows, as query, key and value do, and so share statistics."""


class LayerInputs(NamedTuple):
    """What reaches a stage in one batch, without any padding."""

    inputs: Sequence[tf.Tensor]
    """One for each time that the stage is called."""
    skip: tf.Tensor | None = None
    """What the model adds to the output of the stage's only site, with the outputs last."""
    gain: tf.Tensor | None = None
    """What it first multiplies each output by, as a batch norm or a layer scale does."""


class SequentialPass(Protocol):
    """One pass from a model's inputs to its outputs, dense and pruned side by side."""

    @property
    def order(self) -> Sequence[ParallelOps]:
        """In the order in which the model reaches them."""

    @property
    def obstacles(self) -> Mapping[str, str]:
        """For each kernel that was asked for and is in no stage, the reason."""

    def observe(self, stage: ParallelOps) -> Iterator[tuple[LayerInputs, LayerInputs]]:
        """Yield what `stage` sees of each batch, in the dense model and in the pruned one.

        Stages come in order, and the weights of all earlier ones are then final.
        """

    def substitute(self, name: str, values: tf.Tensor) -> None:
        """Give a weight other values in the pruned model. The real one keeps its own."""

    def close(self) -> None: ...


class Model(Runnable, Protocol):
    """No method of a model changes it, or the files that it came from."""

    @property
    def parameters(self) -> int: ...

    def sequential_pass(self, kernels: Collection[str], batches: DiskList) -> SequentialPass:
        """Find the sites of `kernels`, and stand before the first of them."""

    def with_values(self, values: Values) -> Self:
        """The model that a checkpoint with these values would load as."""


@runtime_checkable
class Shrinkable(Model, Protocol):
    def groups(self) -> list[Group]:
        """Every group, with those that must stay whole, or an error that says why it has none."""

    def cut(self, kept: KeptUnits) -> Self:
        """The narrower model that has only the kept units."""

    def save(self, path: Path, original: Checkpoint, changed: Collection[str]) -> None:
        """Write a cut model in the format of `original`. Only `changed` weights were refitted."""

    def random_inputs(self) -> Inputs:
        """A small seeded batch that the model can run on."""


class Activations(NamedTuple):
    """What recovery compares between two models. Padding is left out."""

    outputs: list[tf.Tensor]
    """As `Model.run` gives them, or some of their rows: the same ones for the same inputs."""
    states: dict[str, tf.Tensor]
    """Inner results, under names that survive a cut."""


class Student(Protocol):
    """A private copy of a model, which runs as in inference and can be trained."""

    @property
    def weights(self) -> Mapping[str, tf.Variable]:
        """The trainable weights in float32. The next pass uses whatever is assigned to them."""

    def gradients(
        self, inputs: Inputs, loss: Callable[[Activations], tf.Tensor]
    ) -> dict[str, tf.Tensor]:
        """The gradient of a scalar `loss`, for each weight that it depends on."""

    def activations(self, inputs: Inputs) -> Activations: ...


@runtime_checkable
class Trainable(Model, Protocol):
    def activations(self, inputs: Inputs) -> Activations: ...

    def student(self, names: Collection[str]) -> Student:
        """A copy in which those of `names` that the model itself trains can be trained."""
