"""Implements the protocols of `models/protocol.py` for a Keras model."""

import copy
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any, Self

import keras
import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from pruner.data.disk_list import DiskList
from pruner.data.runnable import (
    ChannelVariances,
    Inputs,
    InputSpec,
    Runnable,
    RunnableFunction,
    Task,
)
from pruner.errors import PrunerError
from pruner.formats.keras.saved_config import saved_loss
from pruner.formats.keras.whole_model import KerasFolder
from pruner.formats.protocol import Checkpoint
from pruner.models.graph.graph import Graph, GraphRunner, Overrides, common_specs
from pruner.models.graph.normalization import NormalizationProbe
from pruner.models.graph.padding import output_masks
from pruner.models.graph.sequential_pass import GraphLinearOp, GraphPass
from pruner.models.keras import channels
from pruner.models.keras.depth import FoundLayer, find_residual_layers
from pruner.models.keras.forms import linear_form, output_bias
from pruner.models.keras.functional import Bypass, declared_inputs
from pruner.models.keras.loading import load_safely, names_in_file
from pruner.models.keras.losses import label_translation
from pruner.models.keras.rebuilding import copy_model
from pruner.models.keras.recording import KernelCalls
from pruner.models.keras.skipping import SkipSwitches
from pruner.models.keras.student import KerasStudent
from pruner.models.keras.task import Output, describe_outputs
from pruner.models.keras.tracing import KerasTrace
from pruner.models.keras.weights import model_weights
from pruner.models.linear import LinearForm
from pruner.models.protocol import Activations, LinearOp, SequentialPass, Student, Values
from pruner.models.threads import tensorflow_threads
from pruner.weights.groups import Group, KeptUnits
from pruner.weights.residual_layers import ResidualLayer

_FROM_PYTHON = "pruner.prune_model(model, recipe, calibration=samples), or shrink_model"
_UNKNOWN_AXIS = 64


@dataclass(frozen=True)
class Origin:
    """What an edited model remembers of the file and the model that it was made from."""

    stored_names: Mapping[str, str] = field(default_factory=dict)
    """For each weight that has another name in the file than in memory, the name in the file."""
    absent: frozenset[str] = frozenset()
    """Tensors that the model lacks: averages and copies in the file, and dropped weights."""
    residual_layers: tuple[ResidualLayer, ...] = ()
    loss: Any = None
    """As the file stores it. A model is loaded uncompiled, as compiling can need custom code."""


class KerasModel:
    """A Keras model, with `overrides` that take the place of some weights whenever it runs."""

    def __init__(self, model: keras.Layer, origin: Origin | None = None) -> None:
        self.model = model
        self._origin = origin or Origin()
        weights = model_weights(model, self._origin.stored_names)
        self.weights = {weight.info.name: weight for weight in weights}
        self._name_of = {id(weight.variable): name for name, weight in self.weights.items()}
        self.overrides: Overrides = {}
        # The models that `with_values` makes share these, so that each is worked out only once.
        self._runner = GraphRunner(self._trace)
        self._output_masks = output_masks(self._trace)
        self._normalization_probe = NormalizationProbe(self._trace)
        self._residual_layers = cache(
            lambda: find_residual_layers(model, weights, self._origin.residual_layers)
        )
        self._skipping_runner = GraphRunner(self._graph_with_all_switches)

    @property
    def input_spec(self) -> InputSpec:
        declared = declared_inputs(self.model)
        translation = label_translation({name: y.loss for name, y in self._outputs.items()})
        spec = InputSpec(preprocess=translation, padding_masks=self._output_masks)
        if declared is None:
            return spec
        names = tf.nest.map_structure(lambda x: x.name, declared)
        if isinstance(declared, dict):
            names = {key: key for key in declared}
        size = next(iter(tf.nest.flatten(declared)[0].shape), None)
        return replace(spec, names=names, batch_size=size)

    @property
    def task(self) -> Task:
        return next(iter(self.output_tasks.values()))

    @property
    def output_tasks(self) -> dict[str, Task]:
        return {name: output.task for name, output in self._outputs.items()}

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

    def carrying_state(self) -> Callable[[Inputs], list[NDArray[Any]]]:
        return partial(self._runner, overrides=self.overrides, state={})

    def sequential_pass(
        self, kernels: Collection[str], batches: DiskList, dropped: Collection[str] = ()
    ) -> SequentialPass:
        self._check_has(kernels)
        layers = self._droppable(dropped)
        gone = {name for layer in layers.values() for name in layer.description.tensors}
        obstacles = {
            name: obstacle
            for name in kernels
            if (obstacle := "its layer is dropped" if name in gone else self._obstacle(name))
        }
        watched = {name: self.weights[name] for name in kernels if name not in obstacles}
        switches = SkipSwitches({name: layer.bypass for name, layer in layers.items()})
        trace = KerasTrace(self.model, common_specs(batches), watched, switches)
        obstacles |= {name: obstacle for name in watched if (obstacle := trace.obstacle(name))}
        graph_ops = [
            self._graph_op(name, form, calls)
            for name, calls in trace.calls.items()
            if name not in obstacles and (form := linear_form(self.weights[name]))
        ]
        sequential_pass = GraphPass(self._graph(trace), graph_ops, obstacles, batches)
        for name, value in switches.turned_on(dropped).items():
            sequential_pass.substitute(name, value)
        return sequential_pass

    def with_values(self, values: Values) -> Self:
        """Return the model with these weights overridden. Nothing is copied or traced again."""
        self._check_has(values.keys() - self._origin.absent)
        changed = copy.copy(self)
        vars(changed).pop("_teacher", None)
        changed.overrides = dict(self.overrides) | {
            name: tf.Variable(tf.cast(values[name], weight.variable.dtype))
            for name, weight in self.weights.items()
            if name in values
        }
        return changed

    def groups(self) -> list[Group]:
        return channels.find_groups(self.model, self._origin.stored_names)

    def cut(self, kept: KeptUnits) -> Self:
        values = {name: variable.numpy() for name, variable in self.overrides.items()}
        narrower = channels.cut_model(self.model, kept, values, self._origin.stored_names)
        return type(self)(narrower, self._origin)

    def residual_layers(self) -> list[ResidualLayer]:
        return [layer.description for layer in self._residual_layers().values()]

    def without_layers(self, names: Collection[str]) -> Self:
        shallower = self._copy([layer.bypass for layer in self._droppable(names).values()])
        remaining = {each.info.name for each in model_weights(shallower, self._origin.stored_names)}
        origin = replace(
            self._origin,
            absent=self._origin.absent | (self.weights.keys() - remaining),
            residual_layers=tuple(self.residual_layers()),
        )
        return type(self)(shallower, origin)

    def skipping(self, names: Collection[str]) -> Runnable:
        overrides = {**self.overrides, **SkipSwitches.turned_on(self._droppable(names))}
        run = partial(self._skipping_runner, overrides=overrides)
        return RunnableFunction(self.input_spec, self.task, self.threads, run)

    def built(self) -> keras.Model:
        """Return an ordinary Keras model that has all the edits. With overrides it is a copy."""
        return self._copy([]) if self.overrides else self.model

    def save(self, path: Path, original: Checkpoint, changed: Collection[str]) -> None:
        self.built().save(path, zipped=not isinstance(original, KerasFolder))
        if isinstance(original, KerasFolder):
            original.copy_other_files(path)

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

        return tf.nest.map_structure(values, declared_inputs(self.model))

    def activations(self, inputs: Inputs) -> Activations:
        return self._teacher.activations(inputs)

    def student(self, names: Collection[str]) -> Student:
        return KerasStudent(self.model, self.weights, self.overrides, names)

    def normalization_variances(self, inputs: Inputs) -> list[ChannelVariances]:
        return self._normalization_probe(inputs, self.overrides)

    @cached_property
    def _outputs(self) -> dict[str, Output]:
        return describe_outputs(self.model, self._origin.loss or getattr(self.model, "loss", None))

    @cached_property
    def _teacher(self) -> Student:
        return self.student(())

    def _trace(self, specs: Any) -> Graph:
        return self._graph(KerasTrace(self.model, specs, {}))

    def _graph(self, trace: KerasTrace) -> Graph:
        variables = {name: weight.variable.value for name, weight in self.weights.items()}
        variables |= trace.switches.variables
        is_dict = isinstance(trace.specs, dict)  # A subclassed model has no other names.
        names = sorted(trace.specs) if is_dict else tf.nest.flatten(self.input_spec.names or [])
        names = names if len(names) == len(trace.inputs) else []
        return Graph(trace.function, trace.inputs, trace.outputs, variables, names, trace.masks)

    def _graph_with_all_switches(self, specs: Any) -> Graph:
        layers = self._residual_layers().items()
        bypasses = {name: each.bypass for name, each in layers if not each.description.obstacle}
        return self._graph(KerasTrace(self.model, specs, {}, SkipSwitches(bypasses)))

    def _droppable(self, names: Collection[str]) -> dict[str, FoundLayer]:
        """Return the residual layers of these names, or raise an error if one cannot be dropped."""
        for name in names:
            if name not in self._residual_layers():
                raise PrunerError(f"model {self.model.name!r} has no residual layer {name!r}")
            if obstacle := self._residual_layers()[name].description.obstacle:
                raise PrunerError(f"{name} cannot be dropped: {obstacle}")
        return {name: self._residual_layers()[name] for name in names}

    def _copy(self, bypasses: Sequence[Bypass]) -> keras.Model:
        """Rebuild the model with its overrides as its weights, and without the bypassed layers."""

        def value_of(variable: keras.Variable) -> NDArray[Any]:
            name = self._name_of.get(id(variable), "")
            return np.asarray(self.overrides.get(name, variable).numpy())

        return copy_model(self.model, lambda _: {}, value_of, bypasses)

    def _check_has(self, names: Collection[str]) -> None:
        if missing := [name for name in names if name not in self.weights]:
            raise PrunerError(f"the loaded model has no weight {missing[0]}; call {_FROM_PYTHON}")

    def _obstacle(self, name: str) -> str | None:
        """Say why a kernel's layer cannot be calibrated, or return None."""
        weight = self.weights[name]
        if getattr(weight.layer, "lora_enabled", False):
            return "it has a LoRA adapter"
        if linear_form(weight):
            return None
        if weight.variable.name == "recurrent_kernel":
            return "a recurrent kernel cannot be calibrated"
        return f"{type(weight.layer).__name__} cannot be calibrated"

    def _graph_op(self, name: str, form: LinearForm, calls: KernelCalls) -> GraphLinearOp:
        weight = self.weights[name]
        linear_op = LinearOp(name, self._name_of.get(id(output_bias(weight))), form)
        is_linear = weight.layer.activation in (None, keras.activations.linear)
        output = calls.outputs[0] if is_linear and len(calls.outputs) == 1 else None
        return GraphLinearOp(linear_op, calls.inputs, output, calls.masks, calls.products)


def open_keras(path: Path, checkpoint: Checkpoint) -> KerasModel:
    model = load_safely(path, instead=_FROM_PYTHON)
    copies = frozenset(info.name for info in checkpoint.tensors if info.follows)
    names = names_in_file(model, path, checkpoint)
    return KerasModel(model, Origin(names, copies, loss=saved_loss(path)))
