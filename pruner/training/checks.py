"""What training cannot do with a recipe or an optimizer: its refusals and its warnings."""

from collections.abc import Iterator
from typing import Any

import keras
import tensorflow as tf

from pruner.errors import RecipeError
from pruner.recipes.plan import Plan
from pruner.recipes.recipe import Recipe, check_is_recipe
from pruner.recipes.shrinking import ShrinkPlan


def check_trainable(recipe: Recipe) -> None:
    check_is_recipe(recipe)
    if recipe.drop_layers:
        raise RecipeError(
            "drop_layers is not for training; call shrink_model first, and train its result"
        )
    if recipe.searches:
        (key,) = recipe.amount
        raise RecipeError(
            f"{key}: auto searches among one-shot results, which training cannot do; "
            f"give an amount, such as `{key}: 0.5`"
        )


def check_schedule_fits(plan: Plan | ShrinkPlan) -> None:
    schedule, final = plan.recipe.schedule, plan.recipe.sparsity or plan.recipe.shrink
    if schedule is None:
        return
    if schedule.threshold_decay and plan.recipe.shrinks:
        raise RecipeError("schedule.threshold_decay: `shrink` counts units, so leave this out")
    if isinstance(final, float) and 0 < final < schedule.initial_sparsity:
        raise RecipeError(
            f"schedule.initial_sparsity: {schedule.initial_sparsity:g} is above "
            f"the final sparsity, {final:g}"
        )
    for name, target in plan.targets.items() if isinstance(plan, Plan) else ():
        if schedule.threshold_decay and (target.options.pattern or target.options.balanced):
            raise RecipeError(
                f"schedule.threshold_decay: {name} is balanced or has a pattern, "
                "so it has no single threshold to decay"
            )


def ignored_settings(recipe: Recipe) -> Iterator[str]:
    if recipe.method != "magnitude" and (recipe.method or recipe.calibration):
        remedy = "prune_model first and then train with `keep_zeros: true`"
        yield (
            "training prunes by magnitude and ignores the recipe's calibration and method; to use "
            f"them, call {'shrink_model first and train its result' if recipe.shrinks else remedy}"
        )
    if keys := [key for key in ("goal", "recover", "evaluation") if getattr(recipe, key)]:
        yield (
            f"training ignores the recipe's {' and '.join(keys)}, which only one-shot pruning "
            "uses; judge the model on validation data instead"
        )


def unmasked_averages(optimizers: Any) -> Iterator[str]:
    for optimizer in tf.nest.flatten(optimizers):
        if getattr(optimizer, "use_ema", False) and not isinstance(optimizer, keras.Optimizer):
            yield (
                f"{type(optimizer).__name__} is not a Keras 3 optimizer, so the averages of its "
                "use_ema stay dense; call hook.step() again once they are copied to the weights"
            )
