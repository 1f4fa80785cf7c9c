"""The variables that training prunes, from a Keras model or bare, with the plan for them."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import Any, Self, cast

import keras
import tensorflow as tf

from pruner._internals import weight_average
from pruner.errors import PrunerError, RecipeError
from pruner.models.keras.channels import find_groups
from pruner.models.keras.parts import optimizers_in, parts_of, students_of
from pruner.models.keras.planning import plan_model
from pruner.models.keras.weights import ModelWeight, model_weights
from pruner.recipes.plan import Plan, make_plan
from pruner.recipes.recipe import Recipe, Rule
from pruner.recipes.shrinking import ShrinkPlan, plan_shrinking
from pruner.training.checks import check_schedule_fits, ignored_settings, unmasked_averages
from pruner.weights.groups import Cut, Group
from pruner.weights.keras_roles import with_unique_names
from pruner.weights.name_roles import guess_tensor


@dataclass(frozen=True)
class PlannedVariables:
    plan: Plan | ShrinkPlan
    by_name: dict[str, Any]
    """The Keras or TensorFlow variable of each tensor that gets a mask."""
    optimizers: list[keras.Optimizer]
    models: list[keras.Model]
    """The models whose optimizers count too. A model may be compiled with a new one at any time."""

    @classmethod
    def of(cls, pruned: Any, recipe: Recipe, *others: Any) -> Self:
        """Plan for a model or variables. `others` are optimizers, or models that hold some."""
        if recipe.keep_zeros and not (recipe.amount or recipe.shrinks):
            recipe = recipe.model_copy(update={"sparsity": 0.0})
        planner = _plan_layer if isinstance(pruned, keras.Layer) else _plan_variables
        plan, variables = planner(recipe, pruned)
        check_schedule_fits(plan)
        planned = cls(
            plan,
            {name: variables[name] for name in _masked_tensors(plan)},
            optimizers_in(pruned, others),
            [part for part in parts_of([pruned, others]) if isinstance(part, keras.Model)],
        )
        return planned.with_warnings([*ignored_settings(recipe), *unmasked_averages(others)])

    def with_warnings(self, warnings: Iterable[str]) -> Self:
        return replace(self, plan=replace(self.plan, warnings=(*self.plan.warnings, *warnings)))

    def averages(self, name: str) -> list[tf.Variable]:
        """The moving averages of a variable, which an optimizer may copy over it at any time."""
        compiled = (getattr(model, "optimizer", None) for model in self.models)
        optimizers = dict.fromkeys([*self.optimizers, *compiled])
        found = (weight_average(optimizer, self.by_name[name]) for optimizer in optimizers)
        return [average.value for average in found if average is not None]

    def storage(self, name: str) -> tf.Variable:
        variable = self.by_name[name]
        return variable.value if isinstance(variable, keras.Variable) else variable

    def on_device(self, name: str | None = None) -> AbstractContextManager[Any]:
        """Place ops and new variables on the device of a variable, by default the first one.

        A distributed variable has several devices, so its strategy is left to place them.
        """
        variable = self.storage(name or next(iter(self.by_name)))
        if hasattr(variable, "distribute_strategy") or not variable.device:
            return nullcontext()
        return cast(AbstractContextManager[Any], tf.device(variable.device))

    @property
    def strategy(self) -> tf.distribute.Strategy:
        """The strategy under which the variables were made."""
        first = self.storage(next(iter(self.by_name)))
        return getattr(first, "distribute_strategy", None) or tf.distribute.get_strategy()


def masked_cuts(group: Group) -> list[Cut]:
    """Return the cuts that get zeros when a unit is removed.

    Zeros in the kernels that read it silence it. Zeros in the kernels that produce it keep its
    weights out of later scores.
    """
    return [*group.cuts_that("reads"), *group.cuts_that("produces")]


def _plan_layer(recipe: Recipe, model: keras.Layer) -> tuple[Plan | ShrinkPlan, dict[str, Any]]:
    weights = {weight.info.name: weight for weight in model_weights(model)}
    students = students_of(model)
    if learning := {id(variable) for student in students for variable in student.weights}:
        teaching = {name for name, weight in weights.items() if id(weight.variable) not in learning}
        weights = {name: weight for name, weight in weights.items() if name not in teaching}
        recipe = _without_needless_skips(recipe, teaching, weights)
    variables = {name: weight.variable for name, weight in weights.items()}
    if not recipe.shrinks:
        return plan_model(recipe, weights), variables
    groups = [group for student in students for group in _groups_within(student, weights)]
    infos = [weight.info for weight in weights.values()]
    return plan_shrinking(recipe, infos, groups if students else find_groups(model)), variables


def _masked_tensors(plan: Plan | ShrinkPlan) -> list[str]:
    if not isinstance(plan, ShrinkPlan):
        return list(plan.targets)
    masked = {cut.tensor for group in plan.widths for cut in masked_cuts(group)}
    return [info.name for info in plan.tensors if info.name in masked]


def _groups_within(student: keras.Layer, weights: Mapping[str, ModelWeight]) -> Iterator[Group]:
    """The student's groups, under the names that its weights have in the model around it."""
    outer_names = {id(weight.variable): name for name, weight in weights.items()}
    names = {w.info.name: outer_names[id(w.variable)] for w in model_weights(student)}
    for group in find_groups(student):
        cuts = tuple(replace(cut, tensor=names[cut.tensor]) for cut in group.cuts)
        yield replace(group, name=f"{student.name}/{group.name}", cuts=cuts)


def _without_needless_skips(
    recipe: Recipe, left_out: Iterable[str], planned: Iterable[str]
) -> Recipe:
    """Remove the skipping globs that match only `left_out` weights, such as a teacher's.

    The plan would otherwise refuse them, because they match none of its tensors.
    """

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
    if recipe.shrinks:
        raise RecipeError(
            "shrink: only a Keras 3 model shows which weights belong to one unit; "
            "pass the model, or prune these variables in blocks with `sparsity`"
        )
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


def _named(given: Any) -> list[tuple[str | None, Any]]:
    if isinstance(given, Mapping):
        return [(str(name), variable) for name, variable in given.items()]
    variables = given.trainable_variables if isinstance(given, tf.Module) else given
    return [(None, variable) for variable in tf.nest.flatten(variables)]
