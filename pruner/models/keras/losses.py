"""Reads the loss that a Keras model was compiled with, which says what its outputs and labels mean.

The loss may be given as `compile` took it, or as a file stores it. A custom one is never imported.
"""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import keras
import numpy as np

from pruner.data.runnable import Inputs, Preprocess

_HINGES = ("hinge", "squaredhinge")


class Loss(NamedTuple):
    name: str
    """The name of its function or class, in lower case and without underscores."""
    config: Mapping[str, Any]


def loss_of_output(losses: Any, name: str, position: int) -> Loss:
    """Return one output's loss, from a single one or from a dict or a list of them."""
    config: Mapping[str, Any] = {}
    loss = losses
    if isinstance(losses, Mapping) and "class_name" not in losses:
        loss = losses.get(name)
    elif isinstance(losses, list | tuple):
        loss = losses[position] if position < len(losses) else None
    if isinstance(loss, Mapping):  # A stored function has its name in place of a config.
        stored = loss.get("config")
        loss, config = (
            (loss.get("class_name"), stored) if isinstance(stored, Mapping) else (stored, {})
        )
    elif isinstance(loss, keras.Loss):
        config = loss.get_config()
    if isinstance(loss, str):
        with suppress(ValueError):  # This spells out an alias such as "mse".
            loss = keras.losses.get(loss)
    spelled = loss if isinstance(loss, str) else getattr(loss, "__name__", type(loss).__name__)
    return Loss(spelled.lower().replace("_", ""), config)


def label_translation(losses: Mapping[str, Loss]) -> Preprocess | None:
    """Return a function that converts labels to the metrics' convention, or None if they follow it.

    `losses` holds each output's, by name. The metrics take 0 for no, where a hinge loss takes -1,
    and leave out negative labels, where a loss may have an `ignore_class`.
    """
    names = list(losses)
    ignored = {name: loss.config.get("ignore_class") for name, loss in losses.items()}
    old_and_new = {name: (label, -1) for name, label in ignored.items() if label is not None}
    old_and_new |= {name: (-1, 0) for name in names if losses[name].name in _HINGES}

    def translated(name: str, labels: Any) -> Any:
        name = name if len(names) > 1 else names[0]  # A single output's labels may have any key.
        is_numeric = isinstance(labels, np.ndarray) and labels.dtype.kind in "iuf"
        if name not in old_and_new or not is_numeric:
            return labels
        old, new = old_and_new[name]
        return np.where(labels == old, np.int64(new), labels)

    def translate(inputs: Inputs, labels: Any) -> tuple[Inputs, Any]:
        if isinstance(labels, dict):
            return inputs, {name: translated(name, each) for name, each in labels.items()}
        if isinstance(labels, list | tuple) and len(labels) == len(names):
            return inputs, list(map(translated, names, labels))
        return inputs, translated(names[0], labels)

    return translate if old_and_new else None
