"""Replaces a method of a user's layer while the model is traced, and puts it back afterwards."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import keras
import tensorflow as tf


@contextmanager
def intercepting(layer: keras.Layer, name: str, wrapper: Callable[..., Any]) -> Iterator[None]:
    """Call `wrapper(method, *args, **kwargs)` in place of the layer's method `name`.

    This holds only for calls in the graph that is now being traced. So it leaves alone those in a
    loop or a `tf.function` of the model, and those of other threads.
    """
    graph, method = tf.compat.v1.get_default_graph(), getattr(layer, name)
    instance_method = vars(layer).get(name)

    @functools.wraps(method)
    def replacement(*args: Any, **kwargs: Any) -> Any:
        if tf.compat.v1.get_default_graph() is graph:
            return wrapper(method, *args, **kwargs)
        return method(*args, **kwargs)

    try:
        vars(layer)[name] = replacement
        yield
    finally:
        vars(layer).pop(name, None)
        if instance_method is not None:
            vars(layer)[name] = instance_method
