"""Builds the narrower model."""

from collections.abc import Mapping
from typing import Any

import keras
import numpy as np
from numpy.typing import ArrayLike, NDArray

from pruner.errors import PrunerError
from pruner.models.keras.channels.copying import copy_model
from pruner.models.keras.channels.finding import Trace
from pruner.models.keras.channels.rules import Setting
from pruner.weights.groups import KeptUnits, removed_indices


def cut_model(model: keras.Model, kept: KeptUnits, values: Mapping[str, ArrayLike]) -> keras.Model:
    """A new, uncompiled model that has only the kept units. `model` is unchanged.

    `values` replaces weights, by name and at their full size, before they are cut.
    """
    _check(kept)
    trace = Trace(model)
    names = {key: weight.info.name for key, weight in trace.weights.items()}
    if unknown := sorted(values.keys() - names.values()):
        raise PrunerError(f"model {model.name!r} has no weight named {unknown[0]!r}")
    removed = removed_indices(kept)
    gone = trace.ledger.channels_in(removed)

    def changes_to(layer: keras.Operation) -> dict[str, Any]:
        return {key: _count(setting, gone) for key, setting in trace.settings[id(layer)].items()}

    def value_of(variable: keras.Variable) -> NDArray[Any]:
        name = names.get(id(variable), "")
        value = np.asarray(values[name] if name in values else variable.numpy())
        for axis, indices in removed.get(name, {}).items():
            value = np.delete(value, indices, axis)
        return value

    return copy_model(model, changes_to, value_of)


def _check(kept: KeptUnits) -> None:
    for group, units in kept.items():
        if not units.any():
            raise PrunerError(f"group {group.name!r} must keep at least one unit")
        if group.obstacle and not units.all():
            raise PrunerError(f"group {group.name!r} must stay whole: {group.obstacle}")


def _count(setting: Setting, gone: NDArray[np.bool_]) -> Any:
    if isinstance(setting, tuple):
        return tuple(_count(size, gone) for size in setting)
    if isinstance(setting, np.ndarray):
        return len(setting) - int(gone[setting[setting >= 0]].sum())
    return setting
