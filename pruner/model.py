"""Prunes a live Keras model in place."""

from dataclasses import replace
from typing import Any

import keras
import tensorflow as tf

from pruner._internals import weight_average
from pruner.engine import MagnitudePruning
from pruner.errors import PrunerError
from pruner.keras_weights import ModelWeight, model_weights
from pruner.layout import Grid
from pruner.masks import zero_blocks
from pruner.plan import Plan, make_plan
from pruner.recipe import Recipe, check_is_recipe
from pruner.report import Report
from pruner.reporting.build import warn_of


def prune_model(model: keras.Layer, recipe: Recipe, calibration: Any = None) -> Report:
    """Zero the blocks that `recipe` removes. After an error the model is as it was."""
    check_is_recipe(recipe)
    if calibration is not None or recipe.calibration or recipe.method not in (None, "magnitude"):
        raise PrunerError("calibration is not available")
    weights = {weight.info.name: weight for weight in model_weights(model)}
    plan = _plan(recipe, weights)
    run = MagnitudePruning(plan, lambda name: weights[name].variable.value)
    kept = {
        name: run.select(target, tf.convert_to_tensor(weights[name].variable.value))
        for name, target in plan.targets.items()
    }
    report = run.report()
    for name, target in plan.targets.items():
        _zero_in_place(model, weights[name].variable, kept[name], target.grid)
    return warn_of(report)


def _plan(recipe: Recipe, weights: dict[str, ModelWeight]) -> Plan:
    plan = make_plan(recipe, [weight.info for weight in weights.values()])
    adapted = [
        f"{name} has a LoRA adapter, which keeps its effective kernel dense; merge it first"
        for name in plan.targets
        if getattr(weights[name].layer, "lora_enabled", False)
    ]
    return replace(plan, warnings=(*plan.warnings, *adapted))


def _zero_in_place(model: keras.Layer, variable: Any, kept: tf.Tensor, grid: Grid) -> None:
    # The next `fit` would copy a dense average over the pruned weight.
    average = weight_average(getattr(model, "optimizer", None), variable)
    for holder in (variable,) if average is None else (variable, average):
        holder.assign(zero_blocks(kept, tf.convert_to_tensor(holder.value), grid))
