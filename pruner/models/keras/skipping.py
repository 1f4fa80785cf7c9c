"""Runs a full-size Keras model with some of its residual layers skipped.

The model is traced with a switch after each such layer, which picks the layer's input or its
output. So one graph serves every set of skipped layers, and is no faster for skipping them.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import keras
import tensorflow as tf

from pruner._internals import keras_mask, set_keras_mask
from pruner.models.graph.graph import Overrides
from pruner.models.keras._internals import RUN_GRAPH
from pruner.models.keras.functional import Bypass, Node, run_graph
from pruner.models.keras.patching import intercepting


class SkipSwitches:
    """One switch for each named bypass. A switch is a variable that is on only in an override."""

    def __init__(self, bypasses: Mapping[str, Bypass]) -> None:
        self._bypasses = list(bypasses.values())
        self.variables = {_switch_name(name): tf.Variable(False) for name in bypasses}
        self._switch_of = dict(zip(map(id, self._bypasses), self.variables.values(), strict=True))

    @staticmethod
    def turned_on(names: Iterable[str]) -> Overrides:
        """Return the overrides under which these layers are skipped."""
        return {_switch_name(name): tf.Variable(True) for name in names}

    @contextmanager
    def installed(self) -> Iterator[None]:
        """Add the switches to the graph that is being traced, wherever the model is called."""
        with ExitStack() as stack:
            for graph in {id(bypass.graph): bypass.graph for bypass in self._bypasses}.values():
                stack.enter_context(intercepting(graph, RUN_GRAPH, partial(self._run, graph)))
            yield

    def _run(
        self,
        graph: keras.Model,
        _: Callable[..., Any],
        inputs: Any,
        operation_fn: Callable[[keras.Operation], Any] = lambda operation: operation,
    ) -> Any:
        inputs = keras.tree.flatten(inputs)
        # Each mask is noted at once, because attention takes it off the tensors that it reads.
        masks = {id(x): keras_mask(x) for x in inputs}

        def call(node: Node, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            outputs = operation_fn(node.operation)(*args, **kwargs)
            masks.update({id(y): keras_mask(y) for y in keras.tree.flatten(outputs)})
            return outputs

        def switch(bypass: Bypass, before: tf.Tensor, after: tf.Tensor) -> tf.Tensor:
            is_on = self._switch_of[id(bypass)]
            chosen = tf.where(is_on, tf.cast(before, after.dtype), after)
            chosen.set_shape(after.shape)
            masks[id(chosen)] = _chosen_mask(is_on, masks[id(before)], masks[id(after)])
            set_keras_mask(chosen, masks[id(chosen)])
            return chosen

        outputs = run_graph(graph, inputs, call, self._bypasses, switch)
        return keras.tree.pack_sequence_as(graph.output, outputs)


def _chosen_mask(
    is_on: tf.Variable, before: tf.Tensor | None, after: tf.Tensor | None
) -> tf.Tensor | None:
    """Switch between the padding masks at a layer's two ends. No mask means that all is real."""
    if before is after:
        return after
    return tf.where(is_on, True if before is None else before, True if after is None else after)


def _switch_name(layer: str) -> str:
    return f"{layer} is skipped"
