"""Builds the narrower copy of a model, once the units to keep are chosen."""

from collections.abc import Mapping
from typing import Any

import keras
import numpy as np
from numpy.typing import ArrayLike, NDArray

from pruner.errors import PrunerError
from pruner.models.keras.channels.finding import ChannelAnalysis
from pruner.models.keras.channels.rules import ConfigValue
from pruner.models.keras.rebuilding import copy_model
from pruner.weights.groups import KeptUnits, removed_indices


def cut_model(
    model: keras.Model,
    kept: KeptUnits,
    values: Mapping[str, ArrayLike],
    stored_names: Mapping[str, str] | None = None,
) -> keras.Model:
    """Return a new, uncompiled model that has only the kept units. `model` is unchanged.

    `values` replaces weights, by name and at their full size, before they are cut. `stored_names`
    is as for `model_weights`. The groups may be those of a deeper model that this was made from.
    """
    _check(kept)
    analysis = ChannelAnalysis(model, stored_names)
    names = {key: weight.info.name for key, weight in analysis.weights.items()}
    if unknown := sorted(values.keys() - names.values()):
        raise PrunerError(f"model {model.name!r} has no weight named {unknown[0]!r}")
    present = set(names.values())
    removed = {name: axes for name, axes in removed_indices(kept).items() if name in present}
    gone = analysis.dependencies.channels_in(removed)

    def changes_to(layer: keras.Operation) -> dict[str, Any]:
        return {
            key: _count(config_value, gone)
            for key, config_value in analysis.config_values[id(layer)].items()
        }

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


def _count(config_value: ConfigValue, gone: NDArray[np.bool_]) -> Any:
    """Return a config value with each axis replaced by the number of its channels that stay."""
    if isinstance(config_value, tuple):
        return tuple(_count(size, gone) for size in config_value)
    if isinstance(config_value, np.ndarray):
        return len(config_value) - int(gone[config_value[config_value >= 0]].sum())
    return config_value
