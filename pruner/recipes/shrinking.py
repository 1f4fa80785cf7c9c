"""Turns a recipe and a model's groups into the width that each group keeps."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from pruner.errors import RecipeError
from pruner.recipes.plan import BasePlan, check_globs_match
from pruner.recipes.recipe import Recipe, Rule
from pruner.weights.groups import Group
from pruner.weights.tensors import TensorInfo

_ROUNDED_FROM = 4  # multiples; below that, rounding would move the share too far


@dataclass(frozen=True)
class ShrinkPlan(BasePlan):
    """How wide each group of channels, neurons or heads will be."""

    groups: tuple[Group, ...]
    widths: dict[Group, int]
    """The final width of each group that gets narrower."""
    whole: dict[Group, str]
    """The reason for each group that is left alone."""
    choices: dict[Group, tuple[int, ...]] = field(default_factory=dict)
    """For each group that `shrink: auto` leaves open, its possible widths, widest first."""


def plan_shrinking(
    recipe: Recipe, tensors: Sequence[TensorInfo], groups: Sequence[Group]
) -> ShrinkPlan:
    """Decide each group's width, or raise a `RecipeError` if none can get narrower."""
    _check_rules(recipe, tensors, groups)
    widths: dict[Group, int] = {}
    whole: dict[Group, str] = {}
    choices: dict[Group, tuple[int, ...]] = {}
    warnings = []
    for tied in tied_groups(groups):
        rules = [_rule_for(group, recipe) for group in tied]
        if reason := _reason_to_keep(tied, rules, recipe):
            whole |= {group: group.obstacle or group.config_obstacle or reason for group in tied}
            if any(rule and rule.shrink for rule in rules):
                warnings.append(f"a rule shrinks {tied[0].name}, but it stays whole: {reason}")
            continue
        multiple = next((r.multiple for r in rules if r and r.multiple), recipe.multiple)
        possible = _possible_widths(tied[0], multiple)
        shares = {r.shrink if r and r.shrink is not None else recipe.shrink for r in rules}
        fixed = [share for share in shares if isinstance(share, float)]
        if len(shares) > 1:
            warnings.append(f"{tied[0].setting} is one width for all layers, so the widest is used")
        width = _nearest(possible, tied[0].width * (1 - min(fixed))) if fixed else possible[-1]
        if width == tied[0].width:
            whole |= dict.fromkeys(tied, "the amount rounds to no unit")
        elif fixed:
            widths |= dict.fromkeys(tied, width)
        else:
            choices |= dict.fromkeys(tied, possible)
    if not (widths or choices):
        raise RecipeError(nothing_to_cut(whole))
    return ShrinkPlan(
        recipe, tuple(tensors), tuple(warnings), tuple(groups), widths, whole, choices
    )


def tied_groups(groups: Sequence[Group]) -> list[list[Group]]:
    """Gather the groups that must keep equal widths."""
    tied: dict[object, list[Group]] = {}
    for group in groups:
        tied.setdefault(group.setting or group, []).append(group)
    return list(tied.values())


def nothing_to_cut(whole: dict[Group, str]) -> str:
    reasons = {reason: group.name for group, reason in reversed(whole.items())}
    listed = [f"{name}: {reason}" for reason, name in reversed(reasons.items())][:3]
    cause = "; ".join(listed) or "no layer's outputs are read by another"
    return f"nothing can be cut ({cause}). `sparsity` prunes blocks in any model"


def _rule_for(group: Group, recipe: Recipe) -> Rule | None:
    """A skip on any producer wins, and otherwise the earliest rule that one of them has."""
    rules = [recipe.rule_for(cut.tensor) for cut in group.cuts_that("produces")]
    matched = [rule for rule in recipe.rules if any(rule is other for other in rules)]
    return next((rule for rule in matched if rule.skip), matched[0] if matched else None)


def _reason_to_keep(
    tied: Sequence[Group], rules: Sequence[Rule | None], recipe: Recipe
) -> str | None:
    for group, rule in zip(tied, rules, strict=True):
        reason = group.obstacle or group.config_obstacle
        if rule and rule.skip:
            reason = reason or "skipped by a rule"
        elif recipe.shrink is None and (rule is None or rule.shrink is None):
            reason = reason or "no rule shrinks it"
        if reason:
            shared = f"{group.setting} is one width for all layers, and {group.name} stays: "
            return shared + reason if len(tied) > 1 else reason
    return None


def _possible_widths(group: Group, multiple: int) -> tuple[int, ...]:
    stated = {*(group.widths or range(1, group.width)), group.width}
    step = multiple if group.width >= _ROUNDED_FROM * multiple else 1
    rounded = {width for width in stated if width % step == 0 and width < group.width}
    return tuple(sorted({*(rounded or stated), group.width}, reverse=True))


def _nearest(widths: Sequence[int], wanted: float) -> int:
    return min(widths, key=lambda width: round(abs(width - wanted), 6))


def _check_rules(recipe: Recipe, tensors: Sequence[TensorInfo], groups: Sequence[Group]) -> None:
    producers = {cut.tensor for group in groups for cut in group.cuts_that("produces")}
    for index, rule in enumerate(recipe.rules):
        check_globs_match(index, rule, [info.name for info in tensors], producers)
        if not (rule.skip or any(recipe.rule_for(name) is rule for name in producers)):
            raise RecipeError(
                f"rules[{index}].match: no kernel that it takes produces a group; "
                "--dry-run lists the groups"
            )
