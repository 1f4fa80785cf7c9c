"""Plans structured pruning: the width that each group keeps, and the layers that are dropped."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

from pruner.errors import RecipeError
from pruner.recipes.layers import layers_to_drop
from pruner.recipes.plan import BasePlan, check_globs_match
from pruner.recipes.recipe import Recipe, Rule
from pruner.weights.groups import Group, share_of_weights_removed
from pruner.weights.residual_layers import ResidualLayer
from pruner.weights.tensors import TensorInfo

ONNX_HAS_NO_CONFIG = (
    "The model's config.json limits what can be cut; an output that ends in .onnx has no such limit"
)
_ROUNDED_FROM = 4  # multiples; below that, rounding would move the share too far
_NOTABLE_ROUNDING = 0.25  # of the share that was asked for
_FAR_LESS = 1 / 3  # of the share that was asked for


@dataclass(frozen=True)
class ShrinkPlan(BasePlan):
    """How wide each group of channels, neurons or heads will be, and which layers are dropped."""

    groups: tuple[Group, ...]
    widths: dict[Group, int] = field(default_factory=dict)
    """The final width of each group that gets narrower."""
    whole: dict[Group, str] = field(default_factory=dict)
    """The reason for each group that is left alone."""
    choices: dict[Group, tuple[int, ...]] = field(default_factory=dict)
    """For each group that `shrink: auto` leaves open, its possible widths, widest first."""
    has_config: bool = False
    """Whether the output is loaded from a config.json, whose limits on widths then apply."""
    layers: tuple[ResidualLayer, ...] = ()
    dropped: tuple[ResidualLayer, ...] = ()
    refits_later_layers: bool | None = None
    """Whether the kernels after a dropped layer are refitted, or None if that is still open."""

    @property
    def droppable(self) -> list[ResidualLayer]:
        return [layer for layer in self.layers if not layer.obstacle]

    @cached_property
    def dropped_tensors(self) -> frozenset[str]:
        return frozenset(name for layer in self.dropped for name in layer.tensors)

    @property
    def advice_on_format(self) -> str:
        if not self.has_config:
            return ""
        is_tied = any(len(tied) > 1 for tied in self.tied(self.groups))
        is_limited = is_tied or any(group.config_obstacle for group in self.groups)
        return f". {ONNX_HAS_NO_CONFIG}" if is_limited else ""

    def tied(self, groups: Iterable[Group]) -> list[list[Group]]:
        """Divide `groups` into sets that keep equal widths. Without a config, each is alone."""
        tied: dict[object, list[Group]] = {}
        for group in groups:
            tied.setdefault((self.has_config and group.setting) or group, []).append(group)
        return list(tied.values())

    def is_dropped(self, group: Group) -> bool:
        """Return whether a group lies inside a dropped layer."""
        return bool(group.cuts) and self.dropped_tensors >= {cut.tensor for cut in group.cuts}

    def dropping(self, layers: Iterable[ResidualLayer]) -> Self:
        """Return the plan in which `layers` are dropped, and the groups inside them are not cut."""
        plan = replace(self, dropped=tuple(sorted(layers, key=self.layers.index)))
        return replace(
            plan,
            widths={g: width for g, width in self.widths.items() if not plan.is_dropped(g)},
            choices={g: widths for g, widths in self.choices.items() if not plan.is_dropped(g)},
        )


def plan_shrinking(
    recipe: Recipe,
    tensors: Sequence[TensorInfo],
    groups: Sequence[Group],
    layers: Sequence[ResidualLayer] = (),
    has_config: bool = False,
) -> ShrinkPlan:
    """Apply a recipe to a model's groups and layers, or raise a `RecipeError` if nothing can go."""
    _check_rules(recipe, tensors, groups)
    plan = ShrinkPlan(recipe, tuple(tensors), (), tuple(groups), has_config=has_config)
    warnings = [warning for tied in plan.tied(groups) for warning in _plan_width(plan, tied)]
    if recipe.cuts_units and not (plan.widths or plan.choices or recipe.drop_layers):
        raise RecipeError(_nothing_to_cut(plan))
    warnings += _warn_of_other_amounts(plan)
    layers = tuple(_with_rules_applied(layer, recipe) for layer in layers)
    plan = replace(plan, warnings=tuple(warnings), layers=layers)
    return plan.dropping(layers_to_drop(recipe.drop_layers, layers)) if recipe.drop_layers else plan


def _plan_width(plan: ShrinkPlan, tied: Sequence[Group]) -> Iterator[str]:
    """Enter groups of one width in the plan's `widths`, `choices` or `whole`. Yield warnings."""
    recipe, first = plan.recipe, tied[0]
    rules = [_rule_for(group, recipe) for group in tied]
    if reason := _reason_to_keep(plan, tied, rules):
        plan.whole.update({group: _obstacle(plan, group) or reason for group in tied})
        if any(rule and rule.shrink for rule in rules):
            yield f"a rule shrinks {first.name}, but it stays whole: {reason}"
        return
    multiple = next((rule.multiple for rule in rules if rule and rule.multiple), recipe.multiple)
    possible = _possible_widths(plan, first, multiple)
    shares = {_share_for(rule, recipe) for rule in rules}
    fixed = [share for share in shares if isinstance(share, float)]
    if len(shares) > 1:
        yield f"{first.setting} is one width for all layers, so the widest is used"
    width = _nearest(possible, first.width * (1 - min(fixed))) if fixed else possible[-1]
    if width == first.width:
        plan.whole.update(dict.fromkeys(tied, "the amount rounds to no unit"))
    elif fixed:
        plan.widths.update(dict.fromkeys(tied, width))
    else:
        plan.choices.update(dict.fromkeys(tied, possible))


def _warn_of_other_amounts(plan: ShrinkPlan) -> Iterator[str]:
    """Say so if rounding takes much more or less than was asked for, or if little can be cut."""
    recipe = plan.recipe
    for tied in plan.tied(plan.widths):
        shares = [_share_for(_rule_for(group, recipe), recipe) for group in tied]
        asked = min(share for share in shares if isinstance(share, float))
        group, taken = tied[0], 1 - plan.widths[tied[0]] / tied[0].width
        if abs(taken - asked) > _NOTABLE_ROUNDING * asked:
            yield (
                f"{group.name} loses {taken:.0%} of its units and not {asked:.0%}, since "
                f"{plan.widths[group]} of {group.width} is the nearest width that it can have"
            )
            break
    if isinstance(recipe.shrink, float) and not (recipe.rules or recipe.drop_layers):
        taken = share_of_weights_removed(plan.widths, plan.tensors)
        if taken < _FAR_LESS * recipe.shrink:
            yield (
                f"shrink: {recipe.shrink:g} removes only {taken:.1%} of the weights outside the "
                f"embeddings, since most cannot be cut; --dry-run says why{plan.advice_on_format}"
            )


def _nothing_to_cut(plan: ShrinkPlan) -> str:
    reasons = {reason: group.name for group, reason in reversed(plan.whole.items())}
    listed = [f"{name}: {reason}" for reason, name in reversed(reasons.items())][:3]
    cause = "; ".join(listed) or "no layer's outputs are read by another"
    advice = f"`sparsity` prunes blocks in any model{plan.advice_on_format}"
    return f"nothing can be cut ({cause}). {advice}"


def _with_rules_applied(layer: ResidualLayer, recipe: Recipe) -> ResidualLayer:
    is_skipped = any(map(recipe.skips, layer.tensors))
    return replace(layer, obstacle=layer.obstacle or "skipped by a rule") if is_skipped else layer


def _rule_for(group: Group, recipe: Recipe) -> Rule | None:
    """Return the earliest rule among a group's producers. A rule that skips comes first."""
    rules = [recipe.rule_for(cut.tensor) for cut in group.cuts_that("produces")]
    matched = [rule for rule in recipe.rules if any(rule is other for other in rules)]
    return next((rule for rule in matched if rule.skip), matched[0] if matched else None)


def _share_for(rule: Rule | None, recipe: Recipe) -> float | str | None:
    return rule.shrink if rule and rule.shrink is not None else recipe.shrink


def _obstacle(plan: ShrinkPlan, group: Group) -> str | None:
    return group.obstacle or (group.config_obstacle if plan.has_config else None)


def _reason_to_keep(
    plan: ShrinkPlan, tied: Sequence[Group], rules: Sequence[Rule | None]
) -> str | None:
    for group, rule in zip(tied, rules, strict=True):
        reason = _obstacle(plan, group)
        if rule and rule.skip:
            reason = reason or "skipped by a rule"
        elif _share_for(rule, plan.recipe) is None:
            reason = reason or "no rule shrinks it"
        if reason:
            shared = f"{group.setting} is one width for all layers, and {group.name} stays: "
            return shared + reason if len(tied) > 1 else reason
    return None


def _possible_widths(plan: ShrinkPlan, group: Group, multiple: int) -> tuple[int, ...]:
    stated = {*((plan.has_config and group.widths) or range(1, group.width)), group.width}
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
