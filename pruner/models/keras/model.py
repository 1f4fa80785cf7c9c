"""Implements the protocols of `models/protocol.py` for a Keras model."""

from collections.abc import Collection
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import keras
import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from pruner.data.disk_list import DiskList
from pruner.data.runnable import ChannelVariances, Inputs, InputSpec, Task
from pruner.errors import PrunerError
from pruner.formats.protocol import Checkpoint
from pruner.models.graph.graph import Graph, GraphRunner, Overrides, common_specs
from pruner.models.graph.normalization import NormalizationProbe
from pruner.models.graph.sequential_pass import GraphLinearOp, GraphPass
from pruner.models.keras import channels
from pruner.models.keras.forms import linear_form, output_bias
from pruner.models.keras.loading import load_safely
from pruner.models.keras.student import KerasStudent
from pruner.models.keras.task import output_tasks, task_of
from pruner.models.keras.tracing import KerasTrace, KernelCalls
from pruner.models.keras.weights import model_weights
from pruner.models.linear import LinearForm
from pruner.models.protocol import Activations, LinearOp, SequentialPass, Student, Values
from pruner.models.threads import tensorflow_threads
from pruner.weights.groups import Group, KeptUnits

_FROM_PYTHON = "pruner.prune_model(model, recipe, calibration=samples)"
_UNKNOWN_AXIS = 64


class KerasModel:
    """A Keras model, with `overrides` that take the place of some weights whenever it runs."""

    def __init__(
        self,
        model: keras.Layer,
        overrides: Overrides | None = None,
        runner: GraphRunner | None = None,
    ) -> None:
        self.model = model
        self.weights = {weight.info.name: weight for weight in model_weights(model)}
        self._name_of = {id(weight.variable): name for name, weight in self.weights.items()}
        self.stored_copies: set[str] = set()
        """The names of the tensors in its file that are averages or copies of a weight."""
        self.overrides = dict(overrides or {})
        self._runner = runner or GraphRunner(
            lambda specs: self._graph(KerasTrace(model, specs, {}))
        )

    @property
    def input_spec(self) -> InputSpec:
        declared = self._declared_inputs()
        if declared is None:
            return InputSpec(real_positions=self._real_positions)
        names = tf.nest.map_structure(_name, declared)
        if isinstance(declared, dict):
            names = {key: key for key in declared}
        size = next(iter(tf.nest.flatten(declared)[0].shape), None)
        return InputSpec(names, batch_size=size, real_positions=self._real_positions)

    @property
    def task(self) -> Task:
        return task_of(self.model)

    @property
    def output_tasks(self) -> dict[str, Task]:
        return output_tasks(self.model)

    @property
    def threads(self) -> int | None:
        return tensorflow_threads()

    @property
    def parameters(self) -> int:
        return sum(weight.info.size for weight in self.weights.values())

    def read(self, name: str) -> tf.Tensor:
        return tf.convert_to_tensor(self.overrides.get(name, self.weights[name].variable.value))

    def run(self, inputs: Inputs) -> list[NDArray[Any]]:
        return self._runner(inputs, self.overrides)

    def sequential_pass(self, kernels: Collection[str], batches: DiskList) -> SequentialPass:
        self._check_has(kernels)
        forms = {name: form for name in kernels if (form := linear_form(self.weights[name]))}
        trace = KerasTrace(self.model, common_specs(batches), {n: self.weights[n] for n in forms})
        obstacles = {
            name: obstacle
            for name in kernels
            if (obstacle := self._obstacle(name, forms.get(name)) or trace.obstacle(name))
        }
        graph_ops = [
            self._graph_op(name, forms[name], calls)
            for name, calls in trace.calls.items()
            if name not in obstacles
        ]
        return GraphPass(self._graph(trace), graph_ops, obstacles, batches)

    def with_values(self, values: Values) -> Self:
        """Return the model with these weights overridden. Nothing is copied or traced again."""
        self._check_has(values.keys() - self.stored_copies)
        overrides = {
            name: tf.Variable(tf.cast(values[name], weight.variable.dtype))
            for name, weight in self.weights.items()
            if name in values
        }
        return type(self)(self.model, self.overrides | overrides, self._runner)

    def groups(self) -> list[Group]:
        return channels.find_groups(self.model)

    def cut(self, kept: KeptUnits) -> Self:
        values = {name: variable.numpy() for name, variable in self.overrides.items()}
        return type(self)(channels.cut_model(self.model, kept, values))

    def save(self, path: Path, original: Checkpoint, changed: Collection[str]) -> None:
        self.model.save(path, zipped=not original.files[0].is_dir())

    def random_inputs(self) -> Inputs:
        random = np.random.default_rng(0)

        def values(declared: keras.KerasTensor) -> NDArray[Any]:
            shape = [declared.shape[0] or 2, *(n or _UNKNOWN_AXIS for n in declared.shape[1:])]
            if keras.backend.is_float_dtype(declared.dtype):
                return random.normal(size=shape).astype("float32")
            if declared.dtype == "string":
                return np.full(shape, b"a", object)
            # Only 0 and 1 are sure to be valid as token ids and as masks.
            return (random.random(shape) < 0.75).astype(declared.dtype)

        return tf.nest.map_structure(values, self._declared_inputs())

    def activations(self, inputs: Inputs) -> Activations:
        return self._teacher.activations(inputs)

    def student(self, names: Collection[str]) -> Student:
        return KerasStudent(self.model, self.weights, self.overrides, names)

    def normalization_variances(self, inputs: Inputs) -> list[ChannelVariances]:
        return self._normalization_probe(inputs, self.overrides)

    @cached_property
    def _normalization_probe(self) -> NormalizationProbe:
        return NormalizationProbe(lambda specs: self._graph(KerasTrace(self.model, specs, {})))

    @cached_property
    def _teacher(self) -> Student:
        return self.student(())

    def _real_positions(self, inputs: Inputs) -> NDArray[np.bool_] | None:
        """Return the Keras mask of the main output, if it has one."""
        return next(iter(self._mask_runner(inputs, {})), None)

    @cached_property
    def _mask_runner(self) -> GraphRunner:
        def graph(specs: Any) -> Graph:
            trace = KerasTrace(self.model, specs, {})
            return replace(self._graph(trace), outputs=trace.masks)

        return GraphRunner(graph)

    def _declared_inputs(self) -> Any:
        """Return the model's `keras.Input` tensors, or None for a subclassed model."""
        if isinstance(self.model, keras.Sequential):
            return self.model.inputs[0]
        return self.model.input if isinstance(self.model, keras.Function) else None

    def _graph(self, trace: KerasTrace) -> Graph:
        variables = {name: weight.variable.value for name, weight in self.weights.items()}
        return Graph(trace.function, trace.inputs, trace.outputs, variables)

    def _check_has(self, names: Collection[str]) -> None:
        if missing := [name for name in names if name not in self.weights]:
            raise PrunerError(f"the loaded model has no weight {missing[0]}; call {_FROM_PYTHON}")

    def _obstacle(self, name: str, form: LinearForm | None) -> str | None:
        layer = self.weights[name].layer
        if getattr(layer, "lora_enabled", False):
            return "it has a LoRA adapter"
        return None if form else f"{type(layer).__name__} cannot be calibrated"

    def _graph_op(self, name: str, form: LinearForm, calls: KernelCalls) -> GraphLinearOp:
        weight = self.weights[name]
        linear_op = LinearOp(name, self._name_of.get(id(output_bias(weight))), form)
        is_linear = weight.layer.activation in (None, keras.activations.linear)
        is_plain = is_linear and len(calls.outputs) == 1
        return GraphLinearOp(linear_op, calls.inputs, calls.outputs[0] if is_plain else None)


def _name(tensor: keras.KerasTensor) -> str:
    return str(tensor.name)


def open_keras(path: Path, checkpoint: Checkpoint) -> KerasModel:
    model = KerasModel(load_safely(path, instead=_FROM_PYTHON))
    model.stored_copies = {info.name for info in checkpoint.tensors if info.follows}
    return model
