"""Prunes a live Keras model in place."""

from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import keras
import tensorflow as tf

from pruner._internals import weight_average
from pruner.errors import RecipeError
from pruner.methods.calibration import Outcome, calibrate, read_samples
from pruner.methods.magnitude import MagnitudePruning
from pruner.models.keras.weights import ModelWeight, model_weights
from pruner.recipes.plan import Plan, make_plan
from pruner.recipes.recipe import Recipe, check_is_recipe
from pruner.reporting.build import final_report, warn_of
from pruner.reporting.report import Report


def prune_model(model: keras.Layer, recipe: Recipe, calibration: Any = None) -> Report:
    """Zero the blocks that `recipe` removes. After an error or an interrupt the model is as it was.

    Args:
        model: A built Keras model.
        recipe: What to prune, and by which method.
        calibration: Unlabelled input as `predict` takes it: an array, a list or dict of arrays,
            or a `tf.data.Dataset` of batches. It takes the place of the recipe's own. The default
            method is then `reconstruct`, which also refits the kept weights and the biases.
    """
    check_is_recipe(recipe)
    weights = {weight.info.name: weight for weight in model_weights(model)}
    plan = plan_model(recipe, weights)
    if calibration is None and recipe.calibration:
        calibration = read_samples(recipe.calibration.data, model)
    if calibration is not None:
        outcome = calibrate(model, weights, plan, calibration)
    elif recipe.method in (None, "magnitude"):
        outcome = _by_magnitude(plan, weights)
    else:
        raise RecipeError(f"method: {recipe.method} needs sample input; pass calibration=samples")
    # First, because a warning can be set to raise.
    report = warn_of(outcome.report)
    _apply(outcome, model, weights)
    return report


def plan_model(recipe: Recipe, weights: dict[str, ModelWeight]) -> Plan:
    plan = make_plan(recipe, [weight.info for weight in weights.values()])
    adapted = [
        f"{name} has a LoRA adapter, which keeps its effective kernel dense; merge it first"
        for name in plan.targets
        if getattr(weights[name].layer, "lora_enabled", False)
    ]
    return replace(plan, warnings=(*plan.warnings, *adapted))


def _by_magnitude(plan: Plan, weights: dict[str, ModelWeight]) -> Outcome:
    run = MagnitudePruning(plan, lambda name: weights[name].variable.value)
    kept = {
        name: run.select(target, tf.convert_to_tensor(weights[name].variable.value))
        for name, target in plan.targets.items()
    }
    return Outcome(plan, final_report(plan, run.rows), kept, refitted={})


def _apply(outcome: Outcome, model: keras.Layer, weights: dict[str, ModelWeight]) -> None:
    """Change every weight, or none."""
    with ExitStack() as undo:
        for name in outcome.changed:
            variable = weights[name].variable
            # The next `fit` would copy a dense average over the pruned weight.
            average = weight_average(getattr(model, "optimizer", None), variable)
            for holder in (variable,) if average is None else (variable, average):
                values = tf.convert_to_tensor(holder.value)
                undo.callback(holder.assign, values)
                holder.assign(outcome.updated(name, values))
        undo.pop_all()
