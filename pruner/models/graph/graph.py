"""A model's forward pass as one flat graph, in which any variable can be given a stand-in."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from pruner.data.runnable import Inputs
from pruner.errors import PrunerError
from pruner.models.errors import cause_of
from pruner.models.graph.copying import copy_between

Overrides = Mapping[str, tf.Variable]


@dataclass(frozen=True)
class Graph:
    function: Any
    """From `tf.compat.v1.wrap_function`, which orders no op by its side effects."""
    inputs: list[tf.Tensor]
    """In the order of a flattened batch."""
    outputs: list[tf.Tensor]
    variables: Mapping[str, tf.Variable]

    def weight(self, name: str) -> tf.Tensor:
        """The tensor that stands for a variable in the graph."""
        return self.function.graph.capture(self.variables[name].handle)

    def override(self, name: str, values: Any) -> tf.Variable:
        return tf.Variable(tf.cast(values, self.variables[name].dtype))

    @cached_property
    def captured(self) -> Mapping[str, tf.Tensor]:
        """Handles and constants from outside, by the names of the tensors that stand for them."""
        return {inner.name: outer for outer, inner in self.function.graph.captures}

    @cached_property
    def names(self) -> Mapping[int, str]:
        """Each variable's name, by the id of its handle."""
        return {id(variable.handle): name for name, variable in self.variables.items()}


class Subgraph:
    """The ops that lead from some tensors of a graph to others. It updates no variable."""

    def __init__(self, graph: Graph, start: Sequence[tf.Tensor], stop: Any) -> None:
        def forward(*fed: tf.Tensor) -> list[tf.Tensor]:
            known = {own.name: x for own, x in zip(start, fed, strict=True)}
            return copy_between(known, tf.nest.flatten(stop), graph.captured)

        specs = [tf.TensorSpec(x.shape, x.dtype) for x in start]
        self._run = tf.compat.v1.wrap_function(forward, specs)
        self._own = list(self._run.captured_inputs)
        self._graph, self._stop = graph, stop

    def __call__(self, start: Sequence[Any], overrides: Overrides) -> Any:
        chosen = [overrides.get(self._graph.names.get(id(own), "")) for own in self._own]
        self._run.set_external_captures(
            [own if v is None else v.handle for own, v in zip(self._own, chosen, strict=True)]
        )
        try:
            return tf.nest.pack_sequence_as(
                self._stop, self._run(*map(tf.convert_to_tensor, start))
            )
        except tf.errors.InvalidArgumentError as error:
            raise PrunerError(
                f"the model fails on the calibration data: {cause_of(error)}"
            ) from error


class Runner:
    """Runs whole batches, and traces again only for one that the last trace does not fit."""

    def __init__(self, trace: Callable[[Any], Graph]) -> None:
        self._trace = trace
        self._traced: dict[object, tuple[Any, Subgraph]] = {}

    def __call__(self, inputs: Inputs, overrides: Overrides) -> list[NDArray[Any]]:
        arrays = tf.nest.flatten(inputs)
        types = tuple(array.dtype for array in arrays)
        known, _ = self._traced.get(types, (None, None))
        if (specs := common_specs([inputs], known)) != known:
            graph = self._trace(specs)
            self._traced[types] = specs, Subgraph(graph, graph.inputs, graph.outputs)
        return [np.asarray(y) for y in self._traced[types][1](arrays, overrides)]


def common_specs(batches: Iterable[Inputs], specs: Any = None) -> Any:
    """The tightest specs that all `batches` fit, and any earlier `specs`, in their structure."""
    for batch in batches:
        own = tf.nest.map_structure(lambda x: tf.TensorSpec(x.shape, tf.as_dtype(x.dtype)), batch)
        specs = own if specs is None else tf.nest.map_structure(_common_spec, specs, own)
    return specs


def _common_spec(a: tf.TensorSpec, b: tf.TensorSpec) -> tf.TensorSpec:
    if a.dtype != b.dtype:
        raise PrunerError(f"the batches mix {a.dtype.name} and {b.dtype.name}; give them one type")
    return a.most_specific_common_supertype([b])
