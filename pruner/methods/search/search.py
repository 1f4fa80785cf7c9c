"""Searches for the per-layer amounts, and the layers to drop, that meet a goal."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate
from typing import Any

from rich.filesize import decimal

from pruner.errors import PrunerError
from pruner.evaluation.evaluator import Evaluator
from pruner.methods import depth
from pruner.methods.context import CalibrationContext
from pruner.methods.outcome import Outcome
from pruner.methods.search.limits import Limit, LimitSearch
from pruner.methods.search.space import Output, SearchSpace
from pruner.methods.search.sparsities import SparsitySpace
from pruner.methods.search.widths import WidthEstimates, WidthSpace
from pruner.methods.validation import ValidationSet
from pruner.recipes.goals import Goal
from pruner.recipes.shrinking import ShrinkPlan
from pruner.reporting.comparison import Comparison
from pruner.reporting.report import Candidate

_SPARE_SPEED = 0.03
"""Two timings of one model differ by about this much, so the search aims that far above a goal."""
_SPARE_BYTES = 0.002
_TIMING_SECONDS = 8
_SIZES_MEASURED = 5
_CALIBRATIONS_FOR_A_DROP = 4
_MOST_LAYER_COUNTS = 4
_MOST_RETRIES = 3


@dataclass(eq=False)
class _Trial:
    """A calibrated model that the search has measured. The trial of lowest `rank` is the best."""

    space: SearchSpace
    step: int
    candidate: Candidate
    rank: tuple[float, ...]


class Search:
    """Finds the model that loses least at a speed or size, or that is smallest within a drop.

    Only a search for `max_drop` alone chooses by the evaluator's samples and labels. Every other
    choice goes by the divergence on `validation`.
    """

    def __init__(
        self,
        context: CalibrationContext[Any],
        goal: Goal,
        prune: Callable[[CalibrationContext[Any]], Outcome],
        evaluator: Evaluator,
        validation: ValidationSet,
        output: Output,
    ) -> None:
        self._context, self._goal, self._prune = context, goal, prune
        self._evaluator, self._validation, self._output = evaluator, validation, output
        self._limits = self._limits_of(goal)
        self._measurements: dict[SearchSpace, dict[str, LimitSearch]] = {}
        self._trials: list[_Trial] = []
        self._best: tuple[_Trial, Outcome]
        self._retries = 0

    def best(self) -> Outcome:
        """Return the best outcome that can be found, which may still miss the goal."""
        if self._limits:
            self._least_divergence_within_limits()
        else:
            self._most_removed_within_drop(self._goal.max_drop or 0)
        if not self._trials:
            raise PrunerError("nothing that the recipe leaves open has any effect on these samples")
        return self._best_with_candidates()

    def smaller_after_miss(self, comparison: Comparison) -> Outcome | None:
        """Return a smaller outcome if the last one proved too slow or too large, and else None."""
        trial, speed = self._best[0], comparison.times_faster
        found = {"speedup": speed and 1 / speed, "max_size": comparison.file_size}
        missed = {
            key: value
            for key, limit in self._limits.items()
            if (value := found[key]) and value > limit.required
        }
        if not missed or self._retries == _MOST_RETRIES or trial.step == trial.space.path.last_step:
            return None
        self._retries += 1
        trial.candidate = trial.candidate.model_copy(update={"times_faster": speed})
        for key, value in missed.items():
            self._measurements[trial.space][key].correct(trial.step, value)
        trial.rank = (float("inf"), *trial.rank)
        self._try_within_limits(trial.space, at_least=trial.step + 1)
        return self._best_with_candidates()

    def _spaces(self) -> Iterator[SearchSpace]:
        """Yield one search space or, for `drop_layers: auto`, one for each number of layers."""
        context = self._context
        if not isinstance(context.plan, ShrinkPlan):
            yield SparsitySpace(context, self._prune, self._validation)
            return
        estimates = WidthEstimates(context, self._prune, self._validation)
        if context.plan.choices or context.plan.widths:
            yield WidthSpace(estimates, context.plan.dropped)
        if context.plan.recipe.drop_layers == "auto":
            order = depth.dropping_order(context, self._validation)
            for dropped in accumulate([layer] for layer in order):
                yield WidthSpace(estimates, dropped)

    def _least_divergence_within_limits(self) -> None:
        """Drop more layers, which leaves the others wider, for as long as the result improves."""
        nearest: list[LimitSearch] = []
        for space in self._spaces():
            self._context.progress.begin("Measuring the smallest model")
            searches = {key: LimitSearch(limit, space) for key, limit in self._limits.items()}
            if nearest := [search for search in searches.values() if not search.is_in_reach]:
                continue
            self._measurements[space] = searches
            trial = self._try_within_limits(space)
            if self._best[0] is not trial or not trial.step:
                break
            if len(self._trials) == _MOST_LAYER_COUNTS:
                break
        if nearest and not self._trials:
            advice = self._context.plan.advice_on_format
            raise PrunerError(nearest[0].limit.out_of_reach(nearest[0].smallest) + advice)

    def _try_within_limits(self, space: SearchSpace, at_least: int = 0) -> _Trial:
        searches = self._measurements[space]
        step = max(at_least, *(search.first_step() for search in searches.values()))
        if not step and not space.uncalibrated(0).share_removed():
            step = min(1, space.path.last_step)  # The dense model meets the goal already.
        outcome = space.calibrated(step)
        speed = 1 / searches["speedup"].estimate(step) if "speedup" in searches else None
        candidate = self._candidate(outcome, speed)[0]
        divergence = self._validation.divergence_of(outcome.applied_to(self._context.model))
        return self._record(_Trial(space, step, candidate, (0, divergence)), outcome)

    def _most_removed_within_drop(self, max_drop: float) -> None:
        """Drop more layers, which leaves less to cut elsewhere, for as long as more can go."""

        def drop_at(space: SearchSpace, step: int) -> float:
            outcome = space.calibrated(step)
            candidate, drop = self._candidate(outcome)
            rank = (max(drop - max_drop, 0), -candidate.removed)
            self._record(_Trial(space, step, candidate, rank), outcome)
            return drop

        for space in self._spaces():
            earlier = len(self._trials)
            removes_already = space.uncalibrated(0).share_removed() > 0
            if not removes_already or drop_at(space, 0) <= max_drop:
                space.path.last_step_within(
                    max_drop,
                    partial(drop_at, space),
                    _CALIBRATIONS_FOR_A_DROP,
                )
            if earlier and self._best[0] not in self._trials[earlier:]:
                break

    def _candidate(self, outcome: Outcome, speed: float | None = None) -> tuple[Candidate, float]:
        """Compare an outcome in its delivered form. Also return the drop that a goal is held to."""
        self._context.progress.begin(f"Measuring candidate {len(self._trials) + 1}")
        comparison = self._evaluator.compare(self._output.runnable(outcome))
        removed = outcome.share_removed()
        candidate = Candidate(removed=removed, times_faster=speed, drop=comparison.drop)
        return candidate, comparison.worst_drop

    def _record(self, trial: _Trial, outcome: Outcome) -> _Trial:
        """Remember a trial. Only the best one's weights are kept."""
        if not self._trials or trial.rank < self._best[0].rank:
            self._best = trial, outcome
        self._trials.append(trial)
        return trial

    def _best_with_candidates(self) -> Outcome:
        chosen, outcome = self._best
        candidates = tuple(
            trial.candidate.model_copy(update={"chosen": trial is chosen}) for trial in self._trials
        )
        return replace(outcome, rules=tuple(chosen.space.rules(chosen.step)), candidates=candidates)

    def _limits_of(self, goal: Goal) -> dict[str, Limit]:
        limits = {}
        if speedup := goal.speedup:
            limits["speedup"] = Limit(
                required=1 / speedup,
                aim=1 / (speedup * (1 + _SPARE_SPEED)),
                measure=self._relative_time,
                tries=self._output.timings,
                out_of_reach=lambda time: (
                    f"goal.speedup: {speedup:g} is out of reach. With the most that can be "
                    f"removed, the model is {1 / time:.2f} times as fast on these samples; the "
                    "rest of its time goes to what stays whole, which --dry-run lists, and to the "
                    "fixed cost of each call"
                ),
                of_dense=1.0,
            )
        if size := goal.max_size:
            limits["max_size"] = Limit(
                required=size,
                aim=size * (1 - _SPARE_BYTES),
                measure=self._output.size,
                tries=_SIZES_MEASURED,
                out_of_reach=lambda smallest: (
                    f"goal.max_size: {decimal(size)} is out of reach. With the most that can be "
                    f"removed, the output has {decimal(int(smallest))}; the rest is what stays "
                    "whole, which --dry-run lists"
                ),
            )
        return limits

    def _relative_time(self, outcome: Outcome) -> float:
        self._context.progress.begin("Timing a shape")
        runnable = self._output.runnable(outcome)
        return (
            1 / self._evaluator.speedup(runnable, _TIMING_SECONDS, self._output.dense).times_faster
        )
