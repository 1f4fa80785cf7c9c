"""Runs a Keras model on trainable copies of its weights, for recovery by distillation."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

import keras
import tensorflow as tf

from pruner.data.runnable import Inputs
from pruner.models.graph.graph import Overrides, common_specs
from pruner.models.graph.padding import without_padding
from pruner.models.keras.forms import linear_form
from pruner.models.keras.recording import recording_calls
from pruner.models.keras.tracing import infer, widened_outputs
from pruner.models.keras.weights import ModelWeight
from pruner.models.protocol import Activations


class KerasStudent:
    """A `Student` that trains the weights named in `trained`.

    Its states are the inputs of the model's linear layers, under the names of their kernels.
    """

    def __init__(
        self,
        model: keras.Layer,
        weights: Mapping[str, ModelWeight],
        overrides: Overrides,
        trained: Collection[str],
    ) -> None:
        self._model, self._model_weights = model, weights
        self.weights = {
            name: tf.Variable(tf.cast(overrides.get(name, weight.variable.value), tf.float32))
            for name, weight in weights.items()
            if name in trained and weight.variable.trainable
        }
        self._overrides = {**overrides, **self.weights}
        self._specs: Any = None

    def activations(self, inputs: Inputs) -> Activations:
        specs = common_specs([inputs], self._specs)
        if specs != self._specs:
            self._specs = specs
            self._traced = tf.function(self._forward).get_concrete_function(specs)
        activations: Activations = self._traced(tf.nest.map_structure(tf.constant, inputs))
        return activations

    def gradients(
        self, inputs: Inputs, loss: Callable[[Activations], tf.Tensor]
    ) -> dict[str, tf.Tensor]:
        with tf.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(self.weights)
            value = loss(self.activations(inputs))
        gradients = tape.gradient(value, self.weights)
        return {name: tf.convert_to_tensor(g) for name, g in gradients.items() if g is not None}

    def _forward(self, inputs: Inputs) -> Activations:
        replaced = [
            (
                self._model_weights[name].variable,
                tf.cast(values, self._model_weights[name].variable.dtype),
            )
            for name, values in self._overrides.items()
        ]
        linear = {name: each for name, each in self._model_weights.items() if linear_form(each)}
        # In this scope the model reads the replacements, and its own state cannot change.
        with recording_calls(self._model, linear) as calls, keras.StatelessScope(replaced):
            outputs = infer(self._model, inputs)
        states = {
            name: tf.cast(without_padding(each.inputs[0], each.masks[0]), tf.float32)
            for name, each in calls.items()
        }
        return Activations(widened_outputs(outputs), states)
