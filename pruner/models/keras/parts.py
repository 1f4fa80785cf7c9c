"""Finds what a model that is being trained holds: sublayers, optimizers, teachers and students."""

from collections.abc import Iterator, Mapping
from typing import Any

import keras
import tensorflow as tf


def parts_of(models: Any) -> list[Any]:
    """Return the given layers and `tf.Module`s, and all that they hold at any depth."""
    found, pending = {}, list(_contents(models))
    while pending:
        part = pending.pop()
        if isinstance(part, keras.Layer | tf.Module) and id(part) not in found:
            found[id(part)] = part
            pending.extend(_contents(vars(part)))
    return list(found.values())


def optimizers_in(*given: Any) -> list[keras.Optimizer]:
    """Return the given optimizers, and those that the given models hold at any depth."""
    values = _contents([given, [vars(part) for part in parts_of(given)]])
    return list({id(v): v for v in values if isinstance(v, keras.Optimizer)}.values())


def students_of(model: keras.Layer) -> list[keras.Layer]:
    """Return the students of every part of a model that has `teacher` and `student` attributes."""
    distillers = (part for part in parts_of(model) if _layers_held_as("teacher", part))
    return [student for part in distillers for student in _layers_held_as("student", part)]


def frozen_networks(model: keras.Layer) -> list[keras.Model]:
    """Return the models that a subclassed model holds but never trains, such as a loss network."""
    if isinstance(model, keras.Sequential | keras.Function):
        return []
    held = (part for part in model.layers if isinstance(part, keras.Model))
    return [part for part in held if not part.trainable_weights]


def _layers_held_as(role: str, owner: Any) -> list[keras.Layer]:
    """Return the layers in the attribute `role`, or else in those whose names contain it."""
    held = {name: value for name, value in vars(owner).items() if role in name.lower()}
    # Beside `student`, a Distiller holds a view of it that gives its features.
    return [value for value in _contents(held.get(role, held)) if isinstance(value, keras.Layer)]


def _contents(value: Any) -> Iterator[Any]:
    """Yield the leaves of nested containers.

    Unlike `tf.nest.flatten`, this takes sets, and dicts whose keys cannot be sorted.
    """
    if isinstance(value, Mapping | list | tuple | set):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _contents(item)
    else:
        yield value
