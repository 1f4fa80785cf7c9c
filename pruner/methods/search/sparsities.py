"""The sparsities that `sparsity: auto` can choose, with what each costs in quality."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import tensorflow as tf

from pruner.data.disk_list import DiskList
from pruner.masks.targets import score_target
from pruner.methods.context import CalibrationContext
from pruner.methods.outcome import Outcome
from pruner.methods.search.greedy_path import Dial, Ladder
from pruner.methods.search.validation import Probe
from pruner.models.protocol import LayerInputs, Model, ParallelOps, SequentialPass
from pruner.recipes.plan import Plan, Target

_SPARSITIES = np.round(np.arange(0, 0.96, 0.025), 3)
_PROBED = 0.5


class Sparsities:
    """The targets of a plan that have no amount of their own."""

    def __init__(
        self,
        context: CalibrationContext[Plan],
        prune: Callable[[CalibrationContext[Plan]], Outcome],
        probe: Probe,
    ) -> None:
        self._context, self._prune, self._probe = context, prune, probe
        self._open = context.plan.budget

    def best_ladder(self) -> Ladder:
        """Prune each layer alone, by half, and scale the curve of its scores to the harm done."""
        context = self._context
        alone = _EachLayerAlone(context.model)
        plan = self._plan_with([_PROBED] * len(self._open))
        trial = self._prune(replace(context, plan=plan, model=alone))  # type: ignore[arg-type]
        dials = []
        for target in self._open:
            names = {target.name, alone.biases.get(target.name)} & set(trial.edits.changed)
            harm = self._probe.harm_with(
                {n: trial.edits.updated(n, context.tensor(n)) for n in names if n}
            )
            curve = _lost_energy(target, context.tensor(target.name))
            damages = harm * curve / (np.interp(_PROBED, _SPARSITIES, curve) or 1)
            dials.append(Dial(_SPARSITIES * target.info.size, damages))
        return Ladder(dials)

    def outcome(self, settings: Sequence[int]) -> Outcome:
        return self._prune(
            replace(self._context, plan=self._plan_with(_SPARSITIES[list(settings)]))
        )

    def rules(self, settings: Sequence[int]) -> list[dict[str, Any]]:
        plan, rules = self._plan_with(_SPARSITIES[list(settings)]), []
        for name, target in plan.targets.items():
            own = plan.recipe.rule_for(name)
            options = own.model_dump(mode="json", exclude_defaults=True) if own else {}
            rules.append({**options, "match": name, **target.options.amount})
        skips = [rule for rule in plan.recipe.rules if rule.skip]
        return [*rules, *(rule.model_dump(mode="json", exclude_defaults=True) for rule in skips)]

    def _plan_with(self, sparsities: Any) -> Plan:
        plan = self._context.plan
        targets, skipped = dict(plan.targets), dict(plan.skipped)
        for target, sparsity in zip(self._open, sparsities, strict=True):
            options = target.options.model_copy(update={"sparsity": float(sparsity)})
            targets[target.name] = replace(target, options=options, in_budget=False)
            if not round(sparsity * target.grid.blocks):
                skipped[targets.pop(target.name).name] = "not worth its cost"
        followers = {name: own for name, own in plan.followers.items() if own in targets}
        skipped |= {
            name: f"follows {own}" for name, own in plan.followers.items() if own not in targets
        }
        return replace(plan, targets=targets, skipped=skipped, followers=followers)


def _lost_energy(target: Target, kernel: tf.Tensor) -> Any:
    """The squares of the lowest block scores, for each sparsity, over the share that is left.

    The weights that are left make up for the others, and can do so less as they get fewer.
    """
    scores = np.sort(tf.cast(score_target(target, kernel), tf.float64).numpy(), axis=None)
    lost = np.interp(
        _SPARSITIES * scores.size, np.arange(scores.size + 1), np.cumsum([0, *scores**2])
    )
    return lost / (1 - _SPARSITIES)


class _EachLayerAlone:
    """A model that is its own walk, in which no layer sees what was done to another."""

    def __init__(self, model: Model) -> None:
        self._model = model

    def sequential_pass(self, kernels: Collection[str], batches: DiskList) -> SequentialPass:
        self._walk = self._model.sequential_pass(kernels, batches)
        self.order: Sequence[ParallelOps] = self._walk.order
        self.obstacles: Mapping[str, str] = self._walk.obstacles
        self.biases = {site.kernel: site.bias for stage in self.order for site in stage}
        return self

    def observe(self, stage: ParallelOps) -> Iterator[tuple[LayerInputs, LayerInputs]]:
        return self._walk.observe(stage)

    def substitute(self, name: str, values: tf.Tensor) -> None:
        pass

    def close(self) -> None:
        self._walk.close()
