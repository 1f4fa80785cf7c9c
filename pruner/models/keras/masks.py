"""Works out which positions of a layer's input are padding, while a Keras model is traced.

Keras attaches a mask to the tensors that pass between layers, as after `Embedding(mask_zero=True)`.
Inside a layer the mask is often lost: attention takes it off, and so does a plain `x + y`. If such
a layer passes the mask on to its output, then its sublayers are given the mask of its input.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import keras
import tensorflow as tf

from pruner._internals import keras_mask
from pruner.models.keras._internals import graph_of, layers_within
from pruner.models.keras.patching import intercepting

_MASK_ARGUMENTS = ("padding_mask", "decoder_padding_mask", "mask", "query_mask")
"""The arguments that can hold the mask of a layer's first input. The first two are KerasHub's."""


class PaddingMasks:
    def __init__(self) -> None:
        self._enclosing: list[tuple[tf.Tensor | None, dict[int, tf.Tensor | None]]] = []
        """For each layer that is being called, its first input's mask, and the others' by id."""

    @contextmanager
    def following(self, model: keras.Layer) -> Iterator[None]:
        """Follow the masks into the layers of `model` that have sublayers."""
        with ExitStack() as stack:
            for layer in layers_within(model):
                if layer.supports_masking and not graph_of(layer) and len(layers_within(layer)) > 1:
                    stack.enter_context(intercepting(layer, "call", self._call))
            yield

    def of_input(self, x: tf.Tensor, kwargs: dict[str, Any]) -> tf.Tensor | None:
        """Return the mask of `x`, the first argument of a call that has these keyword arguments."""
        given = next((kwargs[key] for key in _MASK_ARGUMENTS if kwargs.get(key) is not None), None)
        mask = given if tf.is_tensor(given) else keras_mask(x)
        if mask is None and self._enclosing:
            first, others = self._enclosing[-1]
            mask = others.get(id(x), first)
        return _if_it_fits(mask, x)

    def _call(self, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        tensors = [x for x in keras.tree.flatten([*args, *kwargs.values()]) if tf.is_tensor(x)]
        first = self.of_input(tensors[0], kwargs) if tensors else None
        self._enclosing.append(
            (first, {id(x): keras_mask(x) for x in tensors if x is not tensors[0]})
        )
        try:
            return call(*args, **kwargs)
        finally:
            self._enclosing.pop()


def _if_it_fits(mask: tf.Tensor | None, x: tf.Tensor) -> tf.Tensor | None:
    if mask is None or not tf.is_symbolic_tensor(mask):
        return None
    rank = mask.shape.rank
    has_free_axis = rank and x.shape.rank and rank < x.shape.rank
    return mask if has_free_axis and mask.shape.is_compatible_with(x.shape[:rank]) else None
