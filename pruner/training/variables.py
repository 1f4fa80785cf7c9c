"""The variables that training prunes, from a Keras model or bare, with the plan for them."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import keras
import tensorflow as tf

from pruner._internals import weight_average
from pruner.errors import PrunerError, RecipeError
from pruner.models.keras.planning import plan_model
from pruner.models.keras.weights import model_weights
from pruner.recipes.plan import Plan, make_plan
from pruner.recipes.recipe import Recipe
from pruner.weights.keras_roles import with_unique_names
from pruner.weights.name_roles import guess_tensor


@dataclass(frozen=True)
class PlannedVariables:
    plan: Plan
    by_name: dict[str, Any]
    """The Keras or TensorFlow variable of each target."""
    optimizers: list[Any]

    @classmethod
    def of(cls, model_or_variables: Any, recipe: Recipe, optimizer: Any = None) -> Self:
        if recipe.keep_zeros and not recipe.amount:
            recipe = recipe.model_copy(update={"sparsity": 0.0})
        if isinstance(model_or_variables, keras.Layer):
            weights = {weight.info.name: weight for weight in model_weights(model_or_variables)}
            plan = plan_model(recipe, weights)
            variables = {name: weight.variable for name, weight in weights.items()}
            # A GAN, for one, holds its optimizers under names of its own.
            held = [*tf.nest.flatten(optimizer), *vars(model_or_variables).values()]
        else:
            plan, variables = _plan_variables(recipe, model_or_variables)
            held = tf.nest.flatten(optimizer)
        _check_schedule_fits(plan)
        return cls(
            replace(plan, warnings=(*plan.warnings, *_ignored_settings(recipe))),
            {name: variables[name] for name in plan.targets},
            [value for value in held if isinstance(value, keras.Optimizer)],
        )

    def averages(self, name: str) -> list[tf.Variable]:
        """The moving averages of a target, which an optimizer may copy over it at any time."""
        found = (weight_average(optimizer, self.by_name[name]) for optimizer in self.optimizers)
        return [average.value for average in found if average is not None]

    def storage(self, name: str) -> tf.Variable:
        variable = self.by_name[name]
        return variable.value if isinstance(variable, keras.Variable) else variable

    @property
    def strategy(self) -> tf.distribute.Strategy:
        """The strategy under which the variables were made."""
        first = self.storage(next(iter(self.by_name)))
        return getattr(first, "distribute_strategy", None) or tf.distribute.get_strategy()


def _plan_variables(recipe: Recipe, given: Any) -> tuple[Plan, dict[str, Any]]:
    variables, infos = {}, {}
    for name, variable in _named(given):
        if not isinstance(variable, tf.Variable | keras.Variable):
            raise PrunerError(
                "expected a Keras 3 model, or a list or dict of variables, "
                f"but found {type(variable).__name__}"
            )
        name = name or getattr(variable, "path", None) or variable.name.removesuffix(":0")
        info = guess_tensor(name, tuple(variable.shape), tf.as_dtype(variable.dtype).name)
        variables[id(variable)], infos[id(variable)] = variable, info
    infos = with_unique_names(infos)
    plan = make_plan(recipe, list(infos.values()))
    return plan, {info.name: variables[key] for key, info in infos.items()}


def _named(given: Any) -> Iterator[tuple[str | None, Any]]:
    if isinstance(given, Mapping):
        yield from ((str(name), variable) for name, variable in given.items())
    else:
        variables = given.trainable_variables if isinstance(given, tf.Module) else given
        yield from ((None, variable) for variable in tf.nest.flatten(variables))


def _check_schedule_fits(plan: Plan) -> None:
    schedule, final = plan.recipe.schedule, plan.recipe.sparsity
    if schedule is None:
        return
    if final and schedule.initial_sparsity > final:
        raise RecipeError(
            f"schedule.initial_sparsity: {schedule.initial_sparsity:g} is above "
            f"the final sparsity, {final:g}"
        )
    for name, target in plan.targets.items():
        if schedule.threshold_decay and (target.options.pattern or target.options.balanced):
            raise RecipeError(
                f"schedule.threshold_decay: {name} is balanced or has a pattern, "
                "so it has no single threshold to decay"
            )


def _ignored_settings(recipe: Recipe) -> Iterator[str]:
    if recipe.method != "magnitude" and (recipe.method or recipe.calibration):
        yield (
            "training prunes by magnitude and ignores the recipe's calibration and method; "
            "to use them, call prune_model first and then train with `keep_zeros: true`"
        )
