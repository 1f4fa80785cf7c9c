"""Prunes a live Keras model in place."""

from contextlib import ExitStack
from typing import Any

import keras
import tensorflow as tf

from pruner._internals import weight_average
from pruner.methods.outcome import Outcome
from pruner.models.keras.model import KerasModel
from pruner.models.keras.planning import plan_model
from pruner.recipes.recipe import Recipe, check_is_recipe
from pruner.reporting.build import warn_of
from pruner.reporting.report import Report
from pruner.workflows.one_shot import method_for, run_method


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
    live = KerasModel(model)
    plan = plan_model(recipe, live.weights)
    has_samples = calibration is not None or recipe.calibration is not None
    method = method_for(recipe, has_samples, "pass calibration=samples")
    outcome = run_method(method, plan, live.read, lambda: live, calibration).settled()
    # First, because a warning can be set to raise.
    report = warn_of(outcome.report())
    _apply(outcome, live)
    return report


def _apply(outcome: Outcome, live: KerasModel) -> None:
    """Change every weight, or none."""
    with ExitStack() as undo:
        for name in outcome.changed:
            variable = live.weights[name].variable
            # The next `fit` would copy a dense average over the pruned weight.
            average = weight_average(getattr(live.model, "optimizer", None), variable)
            for holder in (variable,) if average is None else (variable, average):
                values = tf.convert_to_tensor(holder.value)
                undo.callback(holder.assign, values)
                holder.assign(outcome.updated(name, values))
        undo.pop_all()
