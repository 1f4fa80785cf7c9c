"""Prunes a live Keras model in place, or makes a narrower one of it."""

from contextlib import ExitStack
from pathlib import Path
from typing import Any

import keras
import tensorflow as tf

from pruner._internals import weight_average
from pruner.errors import PrunerError, RecipeError
from pruner.methods.context import Context
from pruner.methods.edits import Edits
from pruner.methods.outcome import Outcome
from pruner.methods.shrinking import plan_dead_units
from pruner.models.keras.model import KerasModel
from pruner.models.keras.parts import optimizers_in
from pruner.models.keras.planning import plan_model
from pruner.models.precision import PROCESS_SETTINGS
from pruner.recipes.plan import Plan
from pruner.recipes.recipe import Recipe, check_is_recipe
from pruner.recipes.shrinking import ShrinkPlan
from pruner.reporting.build import warn_of
from pruner.reporting.progress import ProgressCallback, progress_or_bar
from pruner.reporting.report import Report
from pruner.workflows.outputs import NativeOutput
from pruner.workflows.run_config import RunConfig, plan_cuts
from pruner.workflows.running import run


def prune_model(
    model: keras.Layer,
    recipe: Recipe,
    calibration: Any = None,
    evaluation: Any = None,
    *,
    progress: ProgressCallback | None = None,
) -> Report:
    """Zero the blocks that `recipe` removes. After an error or an interrupt the model is as it was.

    Args:
        model: A built Keras model.
        recipe: What to prune, and by which method.
        calibration: Unlabelled input as `predict` takes it, in place of the recipe's own. The
            default method is then `reconstruct`, which also refits the kept weights and the biases.
        evaluation: The same kind of input, or `(inputs, labels)`, on which to compare the result
            with the dense model. The default is a part that is held out of `calibration`.
        progress: As for `prune_checkpoint`. The default is a bar, if there is a terminal.
    """
    check_is_recipe(recipe)
    if recipe.shrinks:
        raise RecipeError(
            "shrink makes a new model with narrower layers; "
            "call small, report = pruner.shrink_model(model, recipe)"
        )
    with PROCESS_SETTINGS:  # Another thread may be pruning the same model.
        live, config = KerasModel(model), RunConfig.of_live_model(recipe, calibration, evaluation)
        outcome, report = _run(config, plan_model(recipe, live.weights), live, progress)
        warn_of(report)  # First, because a warning can be set to raise.
        _apply(outcome.edits, live)
    return report


def shrink_model(
    model: keras.Model,
    recipe: Recipe | None = None,
    calibration: Any = None,
    evaluation: Any = None,
    *,
    progress: ProgressCallback | None = None,
) -> tuple[keras.Model, Report]:
    """Return a new, ordinary model with whole channels, neurons and heads cut out, and a report.

    >>> layers = [keras.Input([8]), keras.layers.Dense(64, "relu"), keras.layers.Dense(2)]
    >>> small, report = shrink_model(keras.Sequential(layers), Recipe(shrink=0.75))
    >>> small.layers[0].units
    16

    Args:
        model: A built functional or Sequential model. It is not changed.
        recipe: One with `shrink` or `drop_layers`. With none, exactly the units that nothing reads
            are cut, such as those that `PruningCallback` has zeroed, and the outputs stay the same.
        calibration: As for `prune_model`. With it, the layers that read a cut are refitted.
        evaluation: As for `prune_model`.
        progress: As for `prune_model`.
    """
    if not isinstance(model, keras.Layer):
        raise PrunerError(
            f"expected a Keras 3 model, not {type(model).__name__}; for a file or a Hugging Face "
            "folder, call pruner.prune_checkpoint(input, output, recipe)"
        )
    with PROCESS_SETTINGS:  # Another thread may be pruning the same model.
        live = KerasModel(model)
        tensors = [weight.info for weight in live.weights.values()]
        if recipe is None:
            # Dead units are those of least magnitude, and cutting them leaves nothing to refit.
            recipe = Recipe(shrink=0, method="magnitude")
            config = RunConfig.of_live_model(recipe, calibration, evaluation)
            plan = plan_dead_units(recipe, tensors, live.groups(), live.read)
        else:
            check_is_recipe(recipe)
            if not recipe.shrinks:
                raise RecipeError(
                    "give the recipe a `shrink`, or call prune_model to remove blocks"
                )
            config = RunConfig.of_live_model(recipe, calibration, evaluation)
            plan = plan_cuts(config, tensors, live)
        outcome, report = _run(config, plan, live, progress)
        return outcome.applied_to(live).built(), warn_of(report)


def _run(
    config: RunConfig, plan: Plan | ShrinkPlan, live: KerasModel, callback: ProgressCallback | None
) -> tuple[Outcome, Report]:
    def save(outcome: Outcome, folder: Path) -> None:
        outcome.applied_to(live).built().save(folder / "model.keras")

    config.check()
    with progress_or_bar(callback) as progress:
        context, output = Context(plan, live.read), NativeOutput(live, save)
        outcome, report = run(config, context, live, output, progress)
    if constrained := [n for n in outcome.edits.values if live.weights[n].variable.constraint]:
        warning = (
            f"{constrained[0]} was refitted without regard to its constraint, "
            "which holds again only after a step of training"
        )
        report = report.model_copy(update={"warnings": (*report.warnings, warning)})
    return outcome, report


def _apply(edits: Edits, live: KerasModel) -> None:
    """Change every weight, or none."""
    optimizers = optimizers_in(live.model)
    with ExitStack() as undo:
        for name in edits.changed:
            variable = live.weights[name].variable
            # The next `fit` would copy a dense average over the pruned weight.
            averages = (weight_average(optimizer, variable) for optimizer in optimizers)
            for holder in (variable, *(found for found in averages if found is not None)):
                values = tf.convert_to_tensor(holder.value)
                undo.callback(holder.assign, values)
                holder.assign(edits.updated(name, values))
        undo.pop_all()
