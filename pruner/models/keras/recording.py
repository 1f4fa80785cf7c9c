"""Records what each kernel is applied to while a Keras model is traced."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import keras
import tensorflow as tf

from pruner.models.graph.padding import mask_of_rows
from pruner.models.keras.forms import applying_layer, linear_form
from pruner.models.keras.masks import PaddingMasks
from pruner.models.keras.patching import intercepting
from pruner.models.keras.weights import ModelWeight


@dataclass
class KernelCalls:
    """The calls of a kernel's layer while the model was traced."""

    inputs: list[tf.Tensor] = field(default_factory=list)
    masks: list[tf.Tensor | None] = field(default_factory=list)
    """For each input, which positions along its leading axes are not padding, if that is known."""
    outputs: list[tf.Tensor | None] = field(default_factory=list)
    """For each call, the output of the kernel's layer, unless that layer runs in a loop."""
    products: list[tf.Tensor] = field(default_factory=list)
    """What the layer passed to its activation in each call. It is empty if that is not known."""
    kernel_reads: set[tf.Operation] = field(default_factory=set)


@contextmanager
def recording_calls(
    model: keras.Layer, kernels: Mapping[str, ModelWeight]
) -> Iterator[dict[str, KernelCalls]]:
    """Give a dict that is filled with the calls of each kernel, in the order of the first calls.

    Each of the `kernels` must have a `linear_form`.
    """
    graph, padding = tf.compat.v1.get_default_graph(), PaddingMasks()
    recorded: dict[str, KernelCalls] = {}
    # Now, because a layer whose `call` is replaced no longer has a form.
    forms = {name: (linear_form(each), applying_layer(each)) for name, each in kernels.items()}
    # And now, because inside a call in mixed precision, a variable's value is a cast of it.
    handles = {name: graph.capture(each.variable.value.handle) for name, each in kernels.items()}

    def record(name: str, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        form, layer = forms[name]
        kernel = handles[name]
        x, earlier_reads = next(iter((*args, *kwargs.values()))), set(kernel.consumers())
        if not tf.is_symbolic_tensor(x):
            return call(*args, **kwargs)
        mask = padding.of_input(x, kwargs)
        outputs = call(*args, **kwargs)
        if isinstance(layer, keras.layers.TimeDistributed):
            x, mask = _steps_as_samples(x), None if mask is None else _steps_as_samples(mask)
        calls = recorded.setdefault(name, KernelCalls())
        calls.inputs.append(x)
        calls.masks.append(mask_of_rows(mask, x, form))
        calls.outputs.append(outputs if layer is kernels[name].layer else None)
        calls.kernel_reads |= set(kernel.consumers()) - earlier_reads
        return outputs

    def record_product(name: str, activation: Callable[..., Any], x: Any) -> Any:
        if tf.is_symbolic_tensor(x):
            recorded.setdefault(name, KernelCalls()).products.append(x)
        return activation(x)

    with ExitStack() as stack:
        if kernels:
            stack.enter_context(padding.following(model))
        for name, (_, layer) in forms.items():
            stack.enter_context(intercepting(layer, "call", partial(record, name)))
            if layer is kernels[name].layer and layer.activation:
                stack.enter_context(
                    intercepting(layer, "activation", partial(record_product, name))
                )
        yield recorded


def _steps_as_samples(x: tf.Tensor) -> tf.Tensor:
    """Reshape `[batch, steps, ...]` to `[batch * steps, ...]`."""
    return tf.reshape(x, [-1, *keras.ops.shape(x)[2:]])
