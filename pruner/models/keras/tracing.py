"""Traces a model into one graph, and finds in it where each kernel is applied."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import keras
import tensorflow as tf

from pruner._internals import keras_mask
from pruner.errors import PrunerError
from pruner.models.errors import cause_of
from pruner.models.keras.weights import ModelWeight
from pruner.ops.pooling import wide_type


@dataclass
class KernelCalls:
    """The calls of a kernel's layer while the model was traced."""

    inputs: list[tf.Tensor] = field(default_factory=list)
    outputs: list[tf.Tensor] = field(default_factory=list)
    kernel_reads: set[tf.Operation] = field(default_factory=set)


class KerasTrace:
    """A model's forward pass on batches that fit `specs`. The model is left as it is."""

    def __init__(self, model: keras.Layer, specs: Any, watched: Mapping[str, ModelWeight]) -> None:
        self.calls: dict[str, KernelCalls] = {}
        """By kernel name, in the order of the first calls."""
        self._watched = watched
        self._model = model
        self._specs = specs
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
        return None if calls.inputs else "the model does not call it"

    def _forward(self, *inputs: tf.Tensor) -> None:
        self.inputs = list(inputs)
        with ExitStack() as stack:
            for name, weight in self._watched.items():
                stack.enter_context(self._watching(name, weight))
            outputs = infer(self._model, tf.nest.pack_sequence_as(self._specs, inputs))
        self.outputs = widened_outputs(outputs)
        self.masks = [mask for mask in map(keras_mask, outputs[:1]) if mask is not None]

    def _watching(self, name: str, weight: ModelWeight) -> AbstractContextManager[None]:
        graph, call = tf.compat.v1.get_default_graph(), weight.layer.call
        kernel = graph.capture(weight.variable.value.handle)

        def watched_call(inputs: tf.Tensor, *args: Any, **kwargs: Any) -> tf.Tensor:
            earlier_reads = set(kernel.consumers())
            outputs = call(inputs, *args, **kwargs)
            if tf.is_symbolic_tensor(inputs) and inputs.graph is outputs.graph is graph:
                calls = self.calls.setdefault(name, KernelCalls())
                calls.inputs.append(inputs)
                calls.outputs.append(outputs)
                calls.kernel_reads |= set(kernel.consumers()) - earlier_reads
            return outputs

        return replaced_call(weight.layer, watched_call)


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


@contextmanager
def replaced_call(layer: keras.Layer, call: Callable[..., Any]) -> Iterator[None]:
    """Replace a layer's `call` for a while. Any `call` that was set on the instance comes back."""
    instance_call = vars(layer).get("call")
    try:
        vars(layer)["call"] = call
        yield
    finally:
        vars(layer).pop("call", None)
        if instance_call is not None:
            vars(layer)["call"] = instance_call
