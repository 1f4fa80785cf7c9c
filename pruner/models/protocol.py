"""The interfaces that the pruning methods need from a model, whatever its framework.

Weights are identified by the names that a recipe's rules match. The *dense* model is the one before
pruning. An *obstacle* is the reason, in words for the user, why something cannot be calibrated or
removed. A *unit* is a channel, a neuron or an attention head, and a *group* is a set of units of
which any may be removed.
"""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Protocol, Self, runtime_checkable

import tensorflow as tf
from numpy.typing import NDArray

from pruner.data.disk_list import DiskList
from pruner.data.runnable import Inputs, Runnable
from pruner.errors import RecipeError
from pruner.formats.protocol import Checkpoint
from pruner.models.linear import LinearForm
from pruner.weights.groups import Group, KeptUnits
from pruner.weights.residual_layers import ResidualLayer

Values = Mapping[str, NDArray[Any]]
"""New values for some weights, in their stored shapes and types."""


Directions = Callable[[Sequence[NDArray[Any]]], list[NDArray[Any]]]
"""Given a batch's floating-point outputs, returns the float32 array to backpropagate from each."""

UNREACHED = "no sample reaches it"
"""The obstacle of a kernel that the model does not apply to the given samples."""


@dataclass(frozen=True)
class LinearOp:
    """A kernel that the model applies as a matrix product, as in a dense layer or a convolution."""

    kernel: str
    bias: str | None
    """A weight that adds one value to each output, in their order."""
    form: LinearForm


ParallelOps = tuple[LinearOp, ...]
"""Linear ops that take the same input, as query, key and value do, and so share statistics."""


class LayerInputs(NamedTuple):
    """What reaches some parallel ops in one batch, without any padding."""

    inputs: Sequence[tf.Tensor]
    """One tensor for each time that the model calls the ops."""
    skip: tf.Tensor | None = None
    """The skip connection that is added to a single op's output, with the outputs last."""
    gain: tf.Tensor | None = None
    """The factor for each output before that sum, as from a batch norm or a layer scale."""


class SequentialPass(Protocol):
    """Runs the dense model and a pruned copy side by side, stopping at each linear op in turn."""

    @property
    def order(self) -> Sequence[ParallelOps]:
        """The ops, in the order in which the model reaches them."""

    @property
    def obstacles(self) -> Mapping[str, str]:
        """For each kernel that was asked for and is not in `order`, the reason."""

    def observe(self, ops: ParallelOps) -> Iterator[tuple[LayerInputs, LayerInputs]]:
        """Yield, for each batch, what reaches `ops` in the dense model and in the pruned one.

        Calls must follow `order`, and the weights of all earlier ops must be final by then.
        """

    def output_gradients(self, directions: Directions) -> Iterator[Mapping[str, tf.Tensor]]:
        """Yield, for each batch, the gradient of the dense model's `sum(outputs * directions)`.

        It is given by kernel, with respect to the op's output times any `gain`, as `[groups, rows,
        outputs]` with the rows of `observe`. Ops without a gradient are left out. Call it first.
        """

    def substitute(self, name: str, values: tf.Tensor) -> None:
        """Give a weight other values in the pruned copy. The dense model is not changed."""

    def close(self) -> None: ...


class Model(Runnable, Protocol):
    """A model that can be calibrated. No method changes it, or the files that it came from."""

    @property
    def parameters(self) -> int: ...

    def sequential_pass(self, kernels: Collection[str], batches: DiskList) -> SequentialPass:
        """Start a layer-by-layer calibration pass over the linear ops of `kernels`."""

    def with_values(self, values: Values) -> Self:
        """Return the model that a checkpoint with these values would load as."""


@runtime_checkable
class Shrinkable(Model, Protocol):
    """A model that structured pruning can rebuild. Its edits chain, and keep the weights' names."""

    def groups(self) -> list[Group]:
        """Return every group, even those that cannot be cut. Raise an error if there is none."""

    def cut(self, kept: KeptUnits) -> Self:
        """Return the narrower model that has only the kept units."""

    def residual_layers(self) -> list[ResidualLayer]:
        """Return the layers that could be dropped whole, in the order in which they run."""

    def without_layers(self, names: Collection[str]) -> Self:
        """Return the shallower model that lacks these residual layers."""

    def skipping(self, names: Collection[str]) -> Runnable:
        """Return the full-size model with the results of these layers ignored. It is no faster."""

    def sequential_pass(
        self, kernels: Collection[str], batches: DiskList, dropped: Collection[str] = ()
    ) -> SequentialPass:
        """As for any model, except that the pruned copy skips the residual layers `dropped`."""

    def save(self, path: Path, original: Checkpoint, changed: Collection[str]) -> None:
        """Write a cut model in the format of `original`. Only `changed` weights were refitted."""

    def random_inputs(self) -> Inputs:
        """Return a small seeded batch that the model can run on."""


@runtime_checkable
class HasConfig(Protocol):
    """A model that is built from a config file, which cannot describe every pruned architecture."""

    def config_obstacle(self) -> str | None:
        """Return why no config can describe this model, or None if one can."""


@runtime_checkable
class TriesCuts(Protocol):
    """A model that finds what can be cut by running trial cuts, usually on a random batch."""

    def with_trial_batch(self, load: Callable[[], Inputs]) -> Self:
        """Return the model itself if a random batch serves, or else a copy that uses `load()`."""


class Activations(NamedTuple):
    """What recovery compares between two models. The states leave out any padding."""

    outputs: list[tf.Tensor]
    """As `Model.run` gives them, or some of their rows: the same ones for the same inputs."""
    states: dict[str, tf.Tensor]
    """Hidden states, under names that are the same in the dense and in the pruned model."""


class Student(Protocol):
    """A private copy of a model, which runs as in inference and can be trained."""

    @property
    def weights(self) -> Mapping[str, tf.Variable]:
        """The trainable weights in float32. The next pass uses whatever is assigned to them."""

    def gradients(
        self, inputs: Inputs, loss: Callable[[Activations], tf.Tensor]
    ) -> dict[str, tf.Tensor]:
        """Return the gradient of a scalar `loss`, for each weight that it depends on."""

    def activations(self, inputs: Inputs) -> Activations: ...


@runtime_checkable
class Trainable(Model, Protocol):
    """A model that recovery can use as a teacher, or train a copy of."""

    def activations(self, inputs: Inputs) -> Activations: ...

    def student(self, names: Collection[str]) -> Student:
        """Return a copy that trains the weights `names`, except for any that are frozen."""


def as_shrinkable(model: Model) -> Shrinkable:
    """Return `model` if structured pruning can rebuild it, and otherwise say what to do."""
    if not isinstance(model, Shrinkable):
        raise RecipeError(
            "shrink rebuilds a model with narrower layers, and a SavedModel's graph has its widths "
            "built in. Shrink the Keras model and export that, or prune blocks with `sparsity`"
        )
    return model


def config_obstacle(model: Shrinkable, dropped: Collection[str]) -> str | None:
    """Return why no config can describe `model` without the layers `dropped`, or else None."""
    shallower = model.without_layers(dropped)
    return shallower.config_obstacle() if isinstance(shallower, HasConfig) else None


def as_trainable(model: Model) -> Trainable:
    """Return `model` if recovery can train it, and otherwise say what to do."""
    if not isinstance(model, Trainable):
        raise RecipeError(
            "recover trains the model, so it needs a Keras or Hugging Face one; leave it out"
        )
    return model
