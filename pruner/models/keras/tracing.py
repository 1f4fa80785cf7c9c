"""Traces a model into one graph, and finds in it where each kernel is applied."""

import inspect
from collections.abc import Mapping
from typing import Any

import keras
import tensorflow as tf

from pruner._internals import keras_mask
from pruner.errors import PrunerError
from pruner.models.errors import cause_of
from pruner.models.keras.recording import KernelCalls, recording_calls
from pruner.models.keras.skipping import SkipSwitches
from pruner.models.keras.weights import ModelWeight
from pruner.models.protocol import UNREACHED
from pruner.ops.pooling import wide_type


class KerasTrace:
    """A model's forward pass on batches that fit `specs`. The model is left as it is."""

    def __init__(
        self,
        model: keras.Layer,
        specs: Any,
        watched: Mapping[str, ModelWeight],
        switches: SkipSwitches | None = None,
    ) -> None:
        self.switches = switches or SkipSwitches({})
        self.calls: dict[str, KernelCalls] = {}
        """By kernel name, in the order of the first calls."""
        self._watched = watched
        self._model = model
        self.specs = specs
        try:
            self.function = tf.compat.v1.wrap_function(self._forward, tf.nest.flatten(specs))
        except (ValueError, TypeError, LookupError, AttributeError, tf.errors.OpError) as error:
            shapes = tf.nest.map_structure(lambda s: f"{s.dtype.name}{s.shape.as_list()}", specs)
            raise PrunerError(
                f"the model cannot run on calibration batches of {shapes}: {cause_of(error)}"
            ) from error

    def obstacle(self, name: str) -> str | None:
        """Say why the recorded calls do not cover every use of a kernel, or return None."""
        calls = self.calls.get(name, KernelCalls())
        kernel = self.function.graph.capture(self._watched[name].variable.value.handle)
        if set(kernel.consumers()) - calls.kernel_reads:
            return "it is used in a loop, a branch, a tf.function or another layer"
        return None if calls.inputs else UNREACHED

    def _forward(self, *inputs: tf.Tensor) -> None:
        self.inputs = list(inputs)
        with recording_calls(self._model, self._watched) as calls, self.switches.installed():
            outputs = infer(self._model, tf.nest.pack_sequence_as(self.specs, inputs))
        self.calls = calls
        self.outputs = widened_outputs(outputs)
        masks = zip(self.outputs, map(keras_mask, outputs), strict=True)
        self.masks = {y.name: mask for y, mask in masks if mask is not None}


def infer(model: keras.Layer, inputs: Any) -> list[tf.Tensor]:
    """Run the model in inference mode, and return its outputs as a flat list."""
    has_mode = "training" in inspect.signature(model.call).parameters
    result = model(inputs, **({"training": False} if has_mode else {}))
    # In the order in which they were declared, which flattening a dict would not keep.
    outputs = tf.nest.flatten(list(result.values()) if isinstance(result, Mapping) else result)
    return [y for y in outputs if isinstance(y, tf.Tensor)]


def widened_outputs(outputs: list[tf.Tensor]) -> list[tf.Tensor]:
    """Cast half-precision outputs to float32."""
    return [tf.cast(y, wide_type(y.dtype)) if y.dtype.is_floating else y for y in outputs]
