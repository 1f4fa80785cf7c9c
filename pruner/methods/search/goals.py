"""Climbs a ladder of amounts until a model is fast enough, or as far as its quality allows."""

from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any

from pruner.data import Samples
from pruner.errors import PrunerError
from pruner.evaluation.evaluator import Evaluator
from pruner.methods.context import CalibrationContext
from pruner.methods.outcome import Outcome
from pruner.methods.search.greedy_path import Ladder
from pruner.methods.search.sparsities import Sparsities
from pruner.methods.search.validation import Probe
from pruner.methods.search.widths import Widths
from pruner.reporting.report import Candidate

_TIMINGS = 7
_DECIDING_SECONDS = 45  # Longer than usual, or one lucky timing would pass for a goal that is met.
_RUNS = 4
_SPARE_SPEED = 0.015  # so that the next measurement, too, meets the goal
_FAST_ENOUGH = 0.02
_MARGIN_A_MISS = 0.04


@dataclass
class _Trial:
    settings: Sequence[int]
    candidate: Candidate
    harm: float


class _Trials:
    """Makes candidates, and holds the weights of only the best."""

    def __init__(
        self,
        context: CalibrationContext[Any],
        space: Widths | Sparsities,
        evaluator: Evaluator,
        probe: Probe,
    ) -> None:
        self._context, self._space, self._evaluator, self._probe = context, space, evaluator, probe
        self._made: list[_Trial] = []
        self._best: tuple[_Trial, Outcome] | None = None

    def make(self, settings: Sequence[int], rank: Callable[[_Trial], object]) -> Candidate:
        """`rank` is lowest for the best of them."""
        outcome = self._space.outcome(settings)
        self._context.progress.begin(f"Measuring candidate {len(self._made) + 1}")
        model = outcome.applied_to(self._context.model)
        speed = (
            self._evaluator.speedup(model, _DECIDING_SECONDS).times_faster
            if outcome.edits.changes_shapes
            else None
        )
        candidate = Candidate(
            removed=outcome.share_removed(),
            times_faster=speed,
            drop=self._evaluator.compare(model).worst_drop,
        )
        trial = _Trial(settings, candidate, self._probe.harm_of(model))
        self._made.append(trial)
        if self._best is None or rank(trial) < rank(self._best[0]):  # type: ignore[operator]
            self._best = trial, outcome
        return candidate

    def best(self) -> Outcome:
        assert self._best
        chosen, outcome = self._best
        candidates = tuple(
            trial.candidate.model_copy(update={"chosen": trial is chosen}) for trial in self._made
        )
        return replace(
            outcome, rules=tuple(self._space.rules(chosen.settings)), candidates=candidates
        )


def search(
    context: CalibrationContext[Any],
    prune: Callable[[CalibrationContext[Any]], Outcome],
    evaluator: Evaluator,
    unfitted: Samples,
) -> Outcome:
    """The best outcome that was found, which may still miss the goal.

    Only a search for `max_drop` chooses by the judge's samples. All else goes by `unfitted`.
    """
    goal = context.plan.recipe.goal
    assert goal
    with closing(Probe(context.model, unfitted)) as probe:
        space = (Widths if context.plan.recipe.shrinks else Sparsities)(context, prune, probe)
        trials = _Trials(context, space, evaluator, probe)
        if isinstance(space, Sparsities):
            _within_drop(space.best_ladder(), trials, goal.max_drop or 0)
        elif goal.speedup is None:
            _within_drop(space.best_ladder(timed=False), trials, goal.max_drop or 0)
        else:
            _to_speed(context, space, trials, evaluator, goal.speedup)
        return trials.best()


def _within_drop(ladder: Ladder, trials: _Trials, max_drop: float) -> None:
    def rank(trial: _Trial) -> tuple[float, float]:
        return max(trial.candidate.drop - max_drop, 0), -trial.candidate.removed

    def excess(rung: int) -> float:
        return trials.make(ladder.settings(rung), rank).drop - max_drop

    known = {0: -max_drop}
    low, high = ladder.bracket(excess, known, _RUNS)
    if low == 0 and high > 1:
        excess(max(high // 8, 1))


def _to_speed(
    context: CalibrationContext[Any],
    space: Widths,
    trials: _Trials,
    evaluator: Evaluator,
    speedup: float,
) -> None:
    context.progress.begin("Timing widths")
    even = space.even_ladder()
    most = evaluator.speedup(space.shaped(even.settings(even.top))).times_faster
    if most < speedup:
        raise PrunerError(
            f"goal.speedup: {speedup:g} is out of reach. With every group at its narrowest, the "
            f"model is {most:.2f} times as fast on these samples; the rest of its time goes to "
            "what stays whole, which --dry-run lists, and to the fixed cost of each call"
        )

    def rank(trial: _Trial) -> tuple[float, float]:
        return max(speedup - (trial.candidate.times_faster or 0), 0), trial.harm

    def first_rung(ladder: Ladder) -> int:
        context.progress.begin("Timing widths")
        aim = speedup * (1 + _SPARE_SPEED)
        known = {0: 1 - aim, ladder.top: 1 - aim / most}

        def time_saved(rung: int) -> float:
            """Time, unlike speed, falls about in step with a ladder's savings."""
            context.progress.update(len(known) - 2, _TIMINGS)
            return 1 - aim / evaluator.speedup(space.shaped(ladder.settings(rung))).times_faster

        return min(ladder.bracket(time_saved, known, _TIMINGS, _FAST_ENOUGH)[1], ladder.top)

    # The estimates can be wrong, and the result must be no worse than an even one.
    ladders = [even] if space.has_one_dial else [space.best_ladder(timed=True), even]
    for ladder in ladders:
        rung = first_rung(ladder)
        for misses in range(1, _RUNS // len(ladders) + 1):
            reached = trials.make(ladder.settings(rung), rank).times_faster or 0
            if reached >= speedup or rung == ladder.top:
                break
            # Timings that misled once would do so again, so each miss buys a wider margin.
            wanted = 1 / (speedup * (1 + misses * _MARGIN_A_MISS))
            rung = ladder.toward_top(rung, (1 / reached - wanted) / (1 / reached - 1 / most))
