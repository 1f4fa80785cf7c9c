"""Turns a recipe and tensor names, shapes and roles into a plan, reading no weights."""

import difflib
import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace

from pruner.errors import PrunerError, RecipeError
from pruner.recipes.coverage import coverage_warnings, is_quantised
from pruner.recipes.erk import erk_sparsities
from pruner.recipes.options import MaskOptions
from pruner.recipes.recipe import Recipe, Rule
from pruner.recipes.validation import shorten
from pruner.weights.layout import CANONICAL, Grid
from pruner.weights.tensors import FLOAT_TYPES, TensorInfo

_NO_RULE = Rule(match=("*",))
_UNTIL_SEARCHED = {"sparsity": 0.5}


@dataclass(frozen=True)
class Target:
    """A tensor to prune, with its options resolved."""

    info: TensorInfo
    options: MaskOptions
    grid: Grid
    in_budget: bool
    """It shares the recipe's sparsity with other tensors, under `global`, `erk` or `auto`."""

    @property
    def name(self) -> str:
        return self.info.name


@dataclass(frozen=True)
class BasePlan:
    """What the plans for blocks and for structured pruning have in common."""

    recipe: Recipe
    tensors: tuple[TensorInfo, ...]
    warnings: tuple[str, ...]

    @property
    def advice_on_format(self) -> str:
        """A sentence to append to an error, if another kind of output could lose more."""
        return ""

    def may_refit(self, name: str) -> bool:
        """Whether a fit may change a weight that is not pruned itself, such as a bias."""
        return not self.recipe.skips(name)


@dataclass(frozen=True)
class Plan(BasePlan):
    """Which tensors lose blocks, and with what options."""

    targets: dict[str, Target]
    skipped: dict[str, str]
    """The reason for each tensor that is left alone."""
    followers: dict[str, str]
    """Stored averages and copies, each with the target whose mask it takes."""

    def may_refit(self, name: str) -> bool:
        return name in self.skipped and super().may_refit(name)

    @property
    def budget(self) -> list[Target]:
        """The targets that share the recipe's sparsity, in the order that breaks ties."""
        return [target for _, target in sorted(self.targets.items()) if target.in_budget]

    @property
    def changed(self) -> dict[str, int]:
        """The size of each target and follower."""
        names = self.targets.keys() | self.followers.keys()
        return {info.name: info.size for info in self.tensors if info.name in names}

    def expected_sparsity(self, target: Target) -> float | None:
        """The share of blocks that will go, where that does not depend on the weights."""
        options, (positions, inputs, outputs) = target.options, target.grid.shape
        if options.pattern:
            kept, group = options.kept_and_group
            return 1 - (inputs // group * kept + min(kept, inputs % group)) / inputs
        values_decide = self.recipe.allocation == "global" or self.recipe.searches
        if options.sparsity is None or (target.in_budget and values_decide):
            return None
        competing = positions * inputs * (1 if options.balanced else outputs)
        return round(options.sparsity * competing) / competing


def make_plan(recipe: Recipe, tensors: Sequence[TensorInfo]) -> Plan:
    """Decide what happens to each tensor, or raise a `RecipeError` if the recipe does not fit."""
    targets, skipped = {}, {}
    rule_of = {}
    for info in tensors:
        rule = rule_of[info.name] = recipe.rule_for(info.name) or _NO_RULE
        if reason := _reason_to_skip(info, rule, recipe):
            skipped[info.name] = reason
        else:
            targets[info.name] = _target(info, rule, recipe)
    for index in range(len(recipe.rules)):
        _check_rule_applies(index, recipe, rule_of, skipped)

    followers = {t.name: t.follows for t in tensors if t.follows and t.follows in targets}
    skipped = {name: reason for name, reason in skipped.items() if name not in followers}
    weights = [info for info in tensors if info.follows is None]
    passed_over = [
        info
        for info in weights
        if info.name in skipped and _asks_to_prune(rule_of[info.name], recipe)
    ]
    warnings = coverage_warnings(weights, passed_over)
    plan = Plan(recipe, tuple(tensors), warnings, targets, skipped, followers)
    if recipe.allocation == "erk":
        plan = _with_erk_sparsities(plan)
    _check_prunes_something(plan)
    return replace(plan, warnings=(*plan.warnings, *_warn_of_normalised(plan)))


def _asks_to_prune(rule: Rule, recipe: Recipe) -> bool:
    return not rule.skip and bool(rule.amount or recipe.amount)


def _reason_to_skip(info: TensorInfo, rule: Rule, recipe: Recipe) -> str | None:
    if info.follows:
        return f"follows {info.follows}"
    if rule.skip:
        return "skipped by a rule"
    if info.role == "quantised":  # Its values are codes, in which zero may stand for anything.
        return "quantised"
    if (rule.role or info.role) != "kernel":
        return "not a kernel"
    if info.dtype not in FLOAT_TYPES:
        return f"stored as {info.dtype}"
    if len(info.shape) < 2:
        return "fewer than two axes"
    if info.size == 0:
        return "empty"
    if not (rule.amount or recipe.amount):
        return "no sparsity, threshold or pattern"
    return None


def _target(info: TensorInfo, rule: Rule, recipe: Recipe) -> Target:
    amount = rule.amount or (_UNTIL_SEARCHED if recipe.searches else recipe.amount)
    # One top-level layout cannot fit both dense and convolution kernels.
    layout = rule.layout or (recipe.layout if len(recipe.layout or "") == len(info.shape) else None)
    balanced = recipe.balanced if rule.balanced is None else rule.balanced
    options = MaskOptions(
        **amount,
        block=rule.block or recipe.block,
        pooling=rule.pooling or recipe.pooling,
        balanced=balanced and "sparsity" in amount,
        layout=layout or info.layout,
    )
    try:
        grid = Grid.over(info.shape, options.layout, options.block)
    except PrunerError as error:
        raise RecipeError(f"{info.name}: {error}") from None
    assumed = options.layout is None or (info.assumed and not (layout and rule.role))
    info = replace(info, role="kernel", layout=grid.layout, assumed=assumed)
    is_shared = recipe.allocation != "uniform" or recipe.searches
    return Target(info, options, grid, in_budget=is_shared and not rule.amount)


def check_globs_match(
    index: int, rule: Rule, names: Collection[str], likely: Collection[str]
) -> None:
    """Refuse a glob that matches none of `names`, and suggest the nearest name.

    A layer's name is as near to its bias as to its kernel, so `likely` names are tried first.
    """
    for glob in rule.match:
        if not any(map(Rule(match=(glob,)).matches, names)):
            nearest = difflib.get_close_matches(glob[:200], likely, n=1, cutoff=0.4)
            nearest = nearest or difflib.get_close_matches(glob[:200], names, n=1, cutoff=0)
            hint = f"; the nearest name is {nearest[0]!r}" if nearest else ""
            raise RecipeError(f"rules[{index}].match: {shorten(glob)} matches no tensor{hint}")


def _check_rule_applies(
    index: int, recipe: Recipe, rule_of: dict[str, Rule], skipped: dict[str, str]
) -> None:
    rule, key = recipe.rules[index], f"rules[{index}].match"
    check_globs_match(index, rule, rule_of.keys(), rule_of.keys() - skipped.keys())
    won = [name for name, winner in rule_of.items() if winner is rule]
    if not won:
        raise RecipeError(f"{key}: earlier rules take every tensor that it matches; move it up")
    if not rule.skip and all(name in skipped for name in won):
        reason = skipped[won[0]]
        hint = "; add `role: kernel` to prune it anyway" if reason == "not a kernel" else ""
        raise RecipeError(f"{key}: matches nothing that can be pruned ({won[0]}: {reason}){hint}")


def _with_erk_sparsities(plan: Plan) -> Plan:
    budget, targets = plan.budget, dict(plan.targets)
    sparsity = float(plan.recipe.sparsity or 0)
    shares = erk_sparsities([(t.info.shape, t.grid) for t in budget], sparsity)
    for target, share in zip(budget, shares, strict=True):
        options = target.options.model_copy(update={"sparsity": share})
        targets[target.name] = replace(target, options=options)
    return replace(plan, targets=targets)


def _warn_of_normalised(plan: Plan) -> Iterator[str]:
    for name, target in plan.targets.items():
        grid, axes = target.grid, target.info.norm_axes
        if axes is None:
            continue
        across = {grid.layout[axis] for axis in axes}
        slices = math.prod(
            n for n, letter in zip(grid.shape, CANONICAL, strict=True) if letter not in across
        )
        if round((plan.expected_sparsity(target) or 0) * grid.blocks) > grid.blocks - slices:
            yield (
                f"{name} loses at most {1 - slices / grid.blocks:.0%}: its layer divides it by "
                "norms, each of which needs a block; use smaller blocks, or remove the weight norm"
            )
            return  # One warning is enough for all such tensors.


def _check_prunes_something(plan: Plan) -> None:
    if not plan.targets:
        if plan.warnings and any(map(is_quantised, plan.tensors)):
            cause = plan.warnings[0]
        elif not any(info.role == "kernel" for info in plan.tensors):
            cause = "no tensor is known to be a kernel; name some in a rule with `role: kernel`"
        elif not plan.recipe.amount:
            cause = "give a sparsity, a threshold or a pattern"
        else:
            cause = "every kernel is skipped"
        raise RecipeError(f"the recipe would prune nothing: {cause}")
    if not plan.recipe.keep_zeros and all(
        0 in (plan.expected_sparsity(target), *target.options.amount.values())
        for target in plan.targets.values()
    ):
        raise RecipeError("the recipe would prune nothing: no tensor loses a whole block")
