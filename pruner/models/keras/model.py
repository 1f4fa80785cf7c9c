"""A Keras model, as the methods see it."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

import keras
import tensorflow as tf

from pruner.errors import PrunerError
from pruner.formats.protocol import Checkpoint
from pruner.models.graph.replay import Graph
from pruner.models.graph.specs import common_specs
from pruner.models.graph.walk import GraphWalk, Use
from pruner.models.keras.errors import load_safely
from pruner.models.keras.forms import linear_form, output_bias
from pruner.models.keras.tracing import Calls, Trace
from pruner.models.keras.weights import model_weights
from pruner.models.linear import LinearForm
from pruner.models.protocol import Site, Walk
from pruner.models.spool import Spool

_FROM_PYTHON = "pruner.prune_model(model, recipe, calibration=samples)"


class KerasModel:
    def __init__(self, model: keras.Layer) -> None:
        self.model = model
        self.weights = {weight.info.name: weight for weight in model_weights(model)}
        self._name_of = {id(weight.variable): name for name, weight in self.weights.items()}

    @property
    def inputs(self) -> Any:
        if isinstance(self.model, keras.Sequential):
            return self.model.inputs[0].name
        if not isinstance(self.model, keras.Function):
            return None
        if isinstance(self.model.input, dict):
            return {key: key for key in self.model.input}
        return tf.nest.map_structure(lambda x: x.name, self.model.input)

    def read(self, name: str) -> tf.Tensor:
        return tf.convert_to_tensor(self.weights[name].variable.value)

    def walk(self, kernels: Collection[str], batches: Spool) -> Walk:
        if missing := [name for name in kernels if name not in self.weights]:
            raise PrunerError(f"the loaded model has no weight {missing[0]}; call {_FROM_PYTHON}")
        forms = {name: form for name in kernels if (form := linear_form(self.weights[name]))}
        trace = Trace(self.model, common_specs(batches), {n: self.weights[n] for n in forms})
        obstacles = {
            name: obstacle
            for name in kernels
            if (obstacle := self._obstacle(name, forms.get(name)) or trace.obstacle(name))
        }
        uses = [
            self._use(name, forms[name], calls)
            for name, calls in trace.calls.items()
            if name not in obstacles
        ]
        variables = {name: weight.variable.value for name, weight in self.weights.items()}
        return GraphWalk(Graph(trace.function, trace.inputs, variables), uses, obstacles, batches)

    def _obstacle(self, name: str, form: LinearForm | None) -> str | None:
        layer = self.weights[name].layer
        if getattr(layer, "lora_enabled", False):
            return "it has a LoRA adapter"
        return None if form else f"{type(layer).__name__} cannot be calibrated"

    def _use(self, name: str, form: LinearForm, calls: Calls) -> Use:
        weight = self.weights[name]
        site = Site(name, self._name_of.get(id(output_bias(weight))), form)
        is_linear = weight.layer.activation in (None, keras.activations.linear)
        is_plain = is_linear and len(calls.outputs) == 1
        return Use(site, calls.inputs, calls.outputs[0] if is_plain else None)


def open_keras(path: Path, checkpoint: Checkpoint) -> KerasModel:
    return KerasModel(load_safely(path, instead=_FROM_PYTHON))
