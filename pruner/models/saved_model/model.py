"""Implements the `Model` protocol of `models/protocol.py` for a SavedModel."""

import re
from collections.abc import Callable, Collection, Iterator, Mapping
from copy import copy
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Self

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray
from tensorflow.core.protobuf.trackable_object_graph_pb2 import TrackableObjectGraph

from pruner.data.batches import Batch, filled_batches, in_batches_of
from pruner.data.disk_list import DiskList
from pruner.data.runnable import ChannelVariances, Inputs, InputSpec, Task
from pruner.errors import PrunerError
from pruner.formats.protocol import Checkpoint
from pruner.formats.tensorflow.bundle import Bundle
from pruner.formats.tensorflow.names import describe_bundle
from pruner.models.errors import cause_of
from pruner.models.graph.graph import Graph, GraphRunner, common_specs
from pruner.models.graph.inlining import inline
from pruner.models.graph.linear_ops import find_linear_ops
from pruner.models.graph.normalization import NormalizationProbe
from pruner.models.graph.padding import output_masks
from pruner.models.graph.sequential_pass import GraphPass
from pruner.models.protocol import SequentialPass, Values
from pruner.models.saved_model.safety import load_checked
from pruner.models.saved_model.task import task_of
from pruner.models.threads import tensorflow_threads
from pruner.ops.pooling import wide_type

__all__ = ["load_checked", "open_saved_model"]

_OBJECT_GRAPH = "_CHECKPOINTABLE_OBJECT_GRAPH"


class _Signature:
    """The loaded serving function, and its variables under the checkpoint's names."""

    def __init__(self, folder: Path) -> None:
        self.loaded = load_checked(folder)  # It owns the variables and tables.
        self.function = _serving(self.loaded.signatures, folder)
        self.specs: dict[str, tf.TensorSpec] = self.function.structured_input_signature[1]
        sizes = {spec.shape[0] if spec.shape.rank else None for spec in self.specs.values()}
        self.batch_size: int | None = sizes.pop() if len(sizes) == 1 else None
        """The batch size, if the signature fixes it."""
        self.runner = GraphRunner(self.trace, self.batch_size)
        self.output_masks = output_masks(self.trace, self.batch_size)
        self.normalization_probe = NormalizationProbe(self.trace)
        self.variables: dict[str, tf.Variable] = {}
        self.captured: list[tuple[str, tf.Variable]] = []
        """Every variable that the signature reads. A stored copy has the name of its weight."""
        self._handles: dict[int, tf.Tensor] = {}
        """By the id of each handle that the signature captures, the handle to read instead."""
        self._find_variables(Bundle(str(folder / "variables/variables")))

    @cached_property
    def graph(self) -> Graph:
        """The graph for any batch that the signature takes."""
        return self.trace(self.specs)

    def trace(self, specs: Any) -> Graph:
        """Inline the signature into one flat graph, for batches that fit `specs`."""
        inputs: list[tf.Tensor] = []
        outputs: list[tf.Tensor] = []

        def forward(*flat: tf.Tensor) -> None:
            inputs.extend(flat)
            call = tf.function(self._call, autograph=False).get_concrete_function(specs)
            graph = tf.compat.v1.get_default_graph()
            captures = [graph.capture(self._handles.get(id(x), x)) for x in call.captured_inputs]
            # The identity consumes each output, so that no other op seems its only consumer.
            outputs.extend(map(tf.identity, inline(call.graph, [*flat, *captures])))

        try:
            function = tf.compat.v1.wrap_function(forward, tf.nest.flatten(specs))
        except PrunerError:
            raise
        except (ValueError, TypeError, tf.errors.OpError) as error:
            raise self._mismatch_error(specs, cause_of(error)) from error
        return Graph(function, inputs, outputs, self.variables, sorted(self.specs))

    def _call(self, inputs: Mapping[str, tf.Tensor]) -> list[tf.Tensor]:
        for name, spec in self.specs.items():
            x = inputs[name]
            can_cast = np.can_cast(x.dtype.as_numpy_dtype, np.int64, "same_kind") or (
                x.dtype.is_floating and spec.dtype.is_floating
            )
            is_fit = x.dtype == spec.dtype or (can_cast and spec.dtype != tf.string)
            if not (is_fit and spec.shape.is_compatible_with(x.shape)):
                raise self._mismatch_error(inputs, f"its signature takes {_described(self.specs)}")
        outputs = self.function(**{n: tf.cast(inputs[n], s.dtype) for n, s in self.specs.items()})
        return [
            tf.cast(y, wide_type(y.dtype)) if y.dtype.is_floating else y
            for y in (outputs[name] for name in sorted(outputs, key=_natural_sort_key))
            if isinstance(y, tf.Tensor)
        ]

    def _mismatch_error(self, specs: Any, cause: str) -> PrunerError:
        return PrunerError(f"the model cannot run on batches of {_described(specs)}: {cause}")

    def _find_variables(self, bundle: Bundle) -> None:
        infos, captured = describe_bundle(bundle), set(map(id, self.function.captured_inputs))
        keys = {info.name: key for key, info in infos.items()}
        used = [
            pair
            for pair in _stored_variables(self.loaded, bundle)
            if id(pair[1].handle) in captured
        ]
        for key, variable in used:
            name, original = infos[key].name, infos[key].follows
            if original and np.array_equal(bundle.read(key), bundle.read(keys[original])):
                name = original  # A stored copy is pruned with its weight, so they count as one.
            self.captured.append((name, variable))
            self._handles[id(variable.handle)] = self.variables.setdefault(name, variable).handle


class SavedModel:
    """A SavedModel's serving signature. It is loaded only when it first has to run."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.overrides: dict[str, tf.Variable] = {}

    @cached_property
    def input_spec(self) -> InputSpec:
        names = {name: name for name in self._signature.specs}
        # Samples that only fill a short batch would advance the state of a stateful model.
        size = self._signature.batch_size if self._signature.graph.assignments() else None
        return InputSpec(names, batch_size=size, padding_masks=self._signature.output_masks)

    @property
    def task(self) -> Task:
        return next(iter(self.output_tasks.values()))

    @cached_property
    def output_tasks(self) -> dict[str, Task]:
        outputs = self._signature.graph.outputs
        return dict(zip(self.output_names, map(task_of, outputs), strict=True))

    @property
    def threads(self) -> int | None:
        return tensorflow_threads()

    @property
    def parameters(self) -> int:
        return sum(v.shape.num_elements() or 0 for v in self._signature.variables.values())

    def run(self, inputs: Inputs) -> list[NDArray[Any]]:
        return self._signature.runner(inputs, self.overrides)

    def carrying_state(self) -> Callable[[Inputs], list[NDArray[Any]]]:
        return partial(self._signature.runner, overrides=self.overrides, state={})

    def normalization_variances(self, inputs: Inputs) -> list[ChannelVariances]:
        if size := self._signature.batch_size:
            inputs = next(filled_batches(inputs, size))
        return self._signature.normalization_probe(inputs, self.overrides)

    def sequential_pass(self, kernels: Collection[str], batches: DiskList) -> SequentialPass:
        if size := self._signature.batch_size:
            given, batches = batches, DiskList()
            for batch in in_batches_of(size, map(Batch, given)):
                batches.append(next(filled_batches(batch.inputs, size)))
        graph = self._signature.trace(common_specs(batches))
        graph_ops, obstacles = find_linear_ops(graph, kernels, batches[0])
        return GraphPass(graph, graph_ops, obstacles, batches, owns_batches=bool(size))

    def with_values(self, values: Values) -> Self:
        overrides = {
            name: tf.Variable(tf.cast(values[name], variable.dtype))
            for name, variable in self._signature.variables.items()
            if name in values
        }
        changed = copy(self)
        vars(changed).update(overrides=self.overrides | overrides)
        return changed

    @property
    def output_names(self) -> list[str]:
        """The names of the signature's outputs, in the order in which `run` gives them."""
        outputs = self._signature.function.structured_outputs
        dense = [name for name, y in outputs.items() if isinstance(y, tf.Tensor | tf.TensorSpec)]
        return sorted(dense, key=_natural_sort_key)

    def loaded_signature(self) -> tuple[Any, Any]:
        """Return a loaded object and its serving function, whose variables have any new values."""
        signature = _Signature(self.folder) if self.overrides else self._signature
        for name, variable in signature.captured:
            if name in self.overrides:
                variable.assign(self.overrides[name])
        return signature.loaded, signature.function

    @cached_property
    def _signature(self) -> _Signature:
        return _Signature(self.folder)


def open_saved_model(path: Path, checkpoint: Checkpoint) -> SavedModel:
    return SavedModel(path if path.is_dir() else path.parent)


def _serving(signatures: Mapping[str, Any], folder: Path) -> Any:
    default = tf.saved_model.DEFAULT_SERVING_SIGNATURE_DEF_KEY
    if default in signatures or len(signatures) == 1:
        return signatures[default if default in signatures else next(iter(signatures))]
    raise PrunerError(
        f"{folder} has no signature `{default}` to run; "
        "save it with tf.saved_model.save(model, folder, signatures=function)"
    )


def _stored_variables(loaded: Any, bundle: Bundle) -> Iterator[tuple[str, tf.Variable]]:
    """Yield each variable of a loaded model, with its key in the checkpoint."""
    if _OBJECT_GRAPH not in bundle.shapes:  # TensorFlow 1 stores a variable under its name.
        named = ((variable.name.removesuffix(":0"), variable) for variable in loaded.variables)
        yield from (pair for pair in named if pair[0] in bundle.shapes)
        return
    nodes = TrackableObjectGraph.FromString(bundle.read(_OBJECT_GRAPH).item()).nodes
    objects, waiting = {0: loaded}, [0]
    while waiting:
        number = waiting.pop()
        if isinstance(objects[number], tf.Variable):
            yield from ((a.checkpoint_key, objects[number]) for a in nodes[number].attributes)
        children = tf.train.TrackableView.children(objects[number])
        for edge in nodes[number].children:
            if edge.node_id not in objects and edge.local_name in children:
                objects[edge.node_id] = children[edge.local_name]
                waiting.append(edge.node_id)


def _natural_sort_key(name: str) -> list[Any]:
    """Sort `output_2` before `output_10`."""
    return [int(part) if part.isdecimal() else part for part in re.split(r"(\d+)", name)]


def _described(specs: Mapping[str, Any]) -> str:
    return ", ".join(f"{name}: {spec.dtype.name}{spec.shape}" for name, spec in specs.items())
