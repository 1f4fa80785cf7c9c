"""A model's forward pass as one flat TensorFlow graph, of which any part can be run.

An *override* is a variable that the graph reads in the place of one of the model's. Pruned weights
are run as overrides, so the model itself never changes.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from pruner.data.batches import run_in_batches_of
from pruner.data.runnable import Inputs
from pruner.errors import PrunerError
from pruner.models.errors import cause_of
from pruner.models.graph.copying import copy_between

Overrides = Mapping[str, tf.Variable]
ASSIGN_OP = "AssignVariableOp"


@dataclass(frozen=True)
class Graph:
    """A traced forward pass, with the variables that it reads under their weights' names."""

    function: Any
    """Made by `tf.compat.v1.wrap_function`, so that assignments run only if asked for."""
    inputs: list[tf.Tensor]
    """In the order that `tf.nest.flatten` gives a batch."""
    outputs: list[tf.Tensor]
    variables: Mapping[str, tf.Variable]
    input_names: Sequence[str]
    """In the order of `inputs`, or empty if they have none."""
    known_masks: Mapping[str, tf.Tensor] = field(default_factory=dict)
    """By tensor name, the padding masks that Keras has attached to outputs."""

    def weight(self, name: str) -> tf.Tensor:
        """Return the tensor through which the graph reads a variable."""
        return self.function.graph.capture(self.variables[name].handle)

    def override(self, name: str, values: Any) -> tf.Variable:
        """Create an override with these values for the variable `name`."""
        return tf.Variable(tf.cast(values, self.variables[name].dtype))

    @cached_property
    def captured(self) -> Mapping[str, tf.Tensor]:
        """The variable handles and constants that the graph captures, by placeholder name."""
        return {inner.name: outer for outer, inner in self.function.graph.captures}

    def override_key(self, handle: tf.Tensor) -> str:
        """Return the key that overrides a captured variable: its name, if it is a weight."""
        return self._names.get(id(handle), str(id(handle)))

    def assignments(self) -> dict[str, tf.Tensor]:
        """Return the values that a run would assign to variables, under their `override_key`."""
        ops = (op for op in self.function.graph.get_operations() if op.type == ASSIGN_OP)
        handles = ((self.captured.get(op.inputs[0].name), op.inputs[1]) for op in ops)
        return {self.override_key(handle): value for handle, value in handles if handle is not None}

    @cached_property
    def _names(self) -> Mapping[int, str]:
        return {id(variable.handle): name for name, variable in self.variables.items()}


class Subgraph:
    """A copy of the ops that compute the tensors `stop` of a graph from the tensors `start`.

    It leaves out every op that updates a variable.
    """

    def __init__(self, graph: Graph, start: Sequence[tf.Tensor], stop: Any) -> None:
        def forward(*fed: tf.Tensor) -> list[tf.Tensor]:
            known = {original.name: x for original, x in zip(start, fed, strict=True)}
            return copy_between(known, tf.nest.flatten(stop), graph.captured)

        specs = [tf.TensorSpec(x.shape, x.dtype) for x in start]
        self._run = tf.compat.v1.wrap_function(forward, specs)
        self._captures = list(self._run.captured_inputs)
        self._graph, self._stop = graph, stop

    def __call__(self, start: Sequence[Any], overrides: Overrides) -> Any:
        """Compute `stop`, in the structure in which it was given, from the values of `start`."""
        chosen = ((x, overrides.get(self._graph.override_key(x))) for x in self._captures)
        self._run.set_external_captures([x if v is None else v.handle for x, v in chosen])
        try:
            return tf.nest.pack_sequence_as(
                self._stop, self._run(*map(tf.convert_to_tensor, start))
            )
        except tf.errors.InvalidArgumentError as error:
            raise PrunerError(
                f"the model fails on the calibration data: {cause_of(error)}"
            ) from error


class GraphRunner:
    """Runs a model on batches, and traces it again only if a batch does not fit the last trace."""

    def __init__(self, trace: Callable[[Any], Graph], batch_size: int | None = None) -> None:
        """If the model takes only `batch_size` samples, other batches are split or filled up."""
        self._trace, self._batch_size = trace, batch_size
        self._traced: dict[object, tuple[Any, Subgraph]] = {}

    def __call__(
        self, inputs: Inputs, overrides: Overrides, state: dict[str, tf.Variable] | None = None
    ) -> list[NDArray[Any]]:
        """Return the outputs for one batch.

        `state` holds further overrides, and is updated with the values that the model assigns.
        """
        return run_in_batches_of(self._batch_size, partial(self._run, overrides, state), inputs)

    def _run(
        self, overrides: Overrides, state: dict[str, tf.Variable] | None, inputs: Inputs
    ) -> list[NDArray[Any]]:
        arrays = tf.nest.flatten(inputs)
        types = tuple(array.dtype for array in arrays)
        known, _ = self._traced.get(types, (None, None))
        if (specs := common_specs([inputs], known)) != known:
            graph = self._trace(specs)
            stop = [graph.outputs, graph.assignments()]
            self._traced[types] = specs, Subgraph(graph, graph.inputs, stop)
        outputs, assigned = self._traced[types][1](arrays, {**overrides, **(state or {})})
        if state is not None:
            state.update({name: tf.Variable(value) for name, value in assigned.items()})
        return [np.asarray(y) for y in outputs]


def common_specs(batches: Iterable[Inputs], specs: Any = None) -> Any:
    """Return the most specific `TensorSpec`s that fit all `batches` and any earlier `specs`."""
    for batch in batches:
        batch_specs = tf.nest.map_structure(
            lambda x: tf.TensorSpec(x.shape, tf.as_dtype(x.dtype)), batch
        )
        specs = (
            batch_specs
            if specs is None
            else tf.nest.map_structure(_common_spec, specs, batch_specs)
        )
    return specs


def _common_spec(a: tf.TensorSpec, b: tf.TensorSpec) -> tf.TensorSpec:
    if a.dtype != b.dtype:
        raise PrunerError(f"the batches mix {a.dtype.name} and {b.dtype.name}; give them one type")
    return a.most_specific_common_supertype([b])
