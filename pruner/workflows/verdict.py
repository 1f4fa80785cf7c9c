"""What a comparison means for its run: a goal that was missed, or a drop to warn of."""

from collections.abc import Callable

from rich.filesize import decimal

from pruner.errors import PrunerError
from pruner.recipes.goals import Goal
from pruner.recipes.recipe import Recipe
from pruner.reporting.comparison import RUINOUS_DROP, Comparison


def check_goal(goal: Goal | None, comparison: Comparison, advice: str = "") -> None:
    """Raise an error of one line that names each part of the goal that was missed."""
    if goal is None:
        return
    missed, hint = [], ""
    if goal.speedup and (comparison.times_faster or 0) < goal.speedup:
        missed.append(f"a speedup of {goal.speedup:g}")
    if goal.max_size and (comparison.file_size or 0) > goal.max_size:
        missed.append(f"a size of at most {decimal(goal.max_size)}")
    if goal.max_drop is not None and comparison.worst_drop > goal.max_drop:
        missed.append(f"a drop of at most {100 * goal.max_drop:g}%")
        hint = ". Removing less, more calibration samples or `recover` may lower the drop"
        if (comparison.quantization_drop or 0) > goal.max_drop:
            hint = ". Quantizing alone costs more than that, so leave `quantize` out or allow more"
    if missed:
        raise PrunerError(
            f"the goal of {' and '.join(missed)} was missed, so nothing was changed or written. "
            f"The best result: {comparison}{hint}{advice}"
        )


def check_size(goal: Goal | None, size: Callable[[], int]) -> None:
    """Raise an error if the goal limits the output's size, and that is larger."""
    if goal and goal.max_size and (found := size()) > goal.max_size:
        raise PrunerError(
            f"the goal of a size of at most {goal.max_size:,} bytes was missed, so nothing was "
            f"changed or written. The output would have {found:,}"
        )


def drop_warnings(recipe: Recipe, comparison: Comparison, calibrated: bool) -> list[str]:
    """Return a warning with remedies for a large drop, unless the goal allows it."""
    if comparison.drop <= RUINOUS_DROP or (recipe.goal and recipe.goal.max_drop is not None):
        return []
    remedies = {
        "calibration data": not calibrated,
        "`method: reconstruct`": calibrated and recipe.method not in (None, "reconstruct"),
        "`recover: {epochs: 1}`": calibrated and not recipe.recover,
        "more calibration samples": calibrated and recipe.recover,
        "smaller blocks": not recipe.shrinks and recipe.block != (1, 1),
    }
    ideas = ", ".join(remedy for remedy, fits in remedies.items() if fits)
    return [f"pruning cost much of the quality: {comparison}. Try {ideas}, or removing less"]
