"""The variables that training prunes, from a Keras model or bare, with the plan for them."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import keras
import tensorflow as tf

from pruner._internals import weight_average
from pruner.errors import PrunerError, RecipeError
from pruner.models.keras.planning import plan_model
from pruner.models.keras.weights import model_weights
from pruner.recipes.plan import Plan, make_plan
from pruner.recipes.recipe import Recipe, Rule
from pruner.training.parts import optimizers_in, parts_of, students_of
from pruner.weights.keras_roles import with_unique_names
from pruner.weights.name_roles import guess_tensor


@dataclass(frozen=True)
class PlannedVariables:
    plan: Plan
    by_name: dict[str, Any]
    """The Keras or TensorFlow variable of each target."""
    optimizers: list[keras.Optimizer]
    models: list[keras.Model]
    """Each may be compiled with another optimizer at any time."""

    @classmethod
    def of(cls, pruned: Any, recipe: Recipe, *others: Any) -> Self:
        """Plan for a model or variables. `others` are optimizers, or models that hold some."""
        if recipe.keep_zeros and not recipe.amount:
            recipe = recipe.model_copy(update={"sparsity": 0.0})
        planner = _plan_layer if isinstance(pruned, keras.Layer) else _plan_variables
        plan, variables = planner(recipe, pruned)
        _check_schedule_fits(plan)
        planned = cls(
            plan,
            {name: variables[name] for name in plan.targets},
            optimizers_in(pruned, others),
            [part for part in parts_of([pruned, others]) if isinstance(part, keras.Model)],
        )
        return planned.with_warnings([*_ignored_settings(recipe), *_unmasked_averages(others)])

    def with_warnings(self, warnings: Iterable[str]) -> Self:
        return replace(self, plan=replace(self.plan, warnings=(*self.plan.warnings, *warnings)))

    def averages(self, name: str) -> list[tf.Variable]:
        """The moving averages of a target, which an optimizer may copy over it at any time."""
        compiled = (getattr(model, "optimizer", None) for model in self.models)
        optimizers = dict.fromkeys([*self.optimizers, *compiled])
        found = (weight_average(optimizer, self.by_name[name]) for optimizer in optimizers)
        return [average.value for average in found if average is not None]

    def storage(self, name: str) -> tf.Variable:
        variable = self.by_name[name]
        return variable.value if isinstance(variable, keras.Variable) else variable

    @property
    def strategy(self) -> tf.distribute.Strategy:
        """The strategy under which the variables were made."""
        first = self.storage(next(iter(self.by_name)))
        return getattr(first, "distribute_strategy", None) or tf.distribute.get_strategy()


def _plan_layer(recipe: Recipe, model: keras.Layer) -> tuple[Plan, dict[str, Any]]:
    weights = {weight.info.name: weight for weight in model_weights(model)}
    if learning := {id(variable) for part in students_of(model) for variable in part.weights}:
        teaching = {name for name, weight in weights.items() if id(weight.variable) not in learning}
        weights = {name: weight for name, weight in weights.items() if name not in teaching}
        recipe = _without_needless_skips(recipe, teaching, weights)
    return plan_model(recipe, weights), {name: w.variable for name, w in weights.items()}


def _without_needless_skips(
    recipe: Recipe, left_out: Iterable[str], planned: Iterable[str]
) -> Recipe:
    """A recipe may well skip the teacher itself, which is no glob that matches nothing."""

    def is_needed(glob: str) -> bool:
        matches = Rule(match=(glob,)).matches
        return any(map(matches, planned)) or not any(map(matches, left_out))

    rules = [
        rule.model_copy(update={"match": tuple(filter(is_needed, rule.match))})
        if rule.skip
        else rule
        for rule in recipe.rules
    ]
    return recipe.model_copy(update={"rules": tuple(rule for rule in rules if rule.match)})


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


def _unmasked_averages(optimizers: Any) -> Iterator[str]:
    for optimizer in tf.nest.flatten(optimizers):
        if getattr(optimizer, "use_ema", False) and not isinstance(optimizer, keras.Optimizer):
            yield (
                f"{type(optimizer).__name__} is not a Keras 3 optimizer, so the averages of its "
                "use_ema stay dense; call hook.step() again once they are copied to the weights"
            )
