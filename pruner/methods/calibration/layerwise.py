"""Prunes a model's layers in order, so that each sees what pruning did to those before it."""

from collections.abc import Callable, Mapping
from contextlib import closing
from dataclasses import dataclass
from typing import Any, NamedTuple

import tensorflow as tf

from pruner.masks import zero_blocks
from pruner.masks.targets import score_target, select_by_size
from pruner.methods.calibration.numbers import narrowed, widened
from pruner.methods.calibration.observation import Observed, affordable_stages, observe, weighted
from pruner.methods.job import CalibratedJob
from pruner.methods.outcome import Outcome
from pruner.models.linear import LinearForm
from pruner.models.protocol import Site, Stage, Walk
from pruner.recipes.plan import Plan, Target


@dataclass(frozen=True)
class Layer:
    """All that a method knows when it prunes one kernel."""

    target: Target
    share: Any
    """The share of its blocks to remove, if it has a sparsity."""
    kernel: tf.Tensor
    form: LinearForm
    observed: Observed
    has_free_bias: bool

    def select(self, sizes: tf.Tensor) -> tuple[tf.Tensor, float | None]:
        return select_by_size(self.target, sizes, self.share)

    def weighted(self) -> tf.Tensor:
        return weighted(self.kernel, self.form, self.observed.moments.mean_squares())


class Choice(NamedTuple):
    method: str
    kept: tf.Tensor
    threshold: float | None
    fitted: tf.Tensor | None = None
    """The kernel, if its kept weights change. A free bias then follows."""


def prune_layerwise(
    job: CalibratedJob, shares: Mapping[str, Any], choose: Callable[[Layer], Choice]
) -> Outcome:
    for name, target in job.plan.targets.items():
        score_target(target, job.tensor(name))  # Refuses NaN before the slow part.
    with closing(job.model.walk(job.plan.targets, job.batches)) as walk:
        return _Layerwise(job, shares, choose, walk).complete()


def free_bias(plan: Plan, site: Site) -> str | None:
    """The site's bias, unless it is pruned itself or a rule says to leave it alone."""
    if site.bias is None or site.bias not in plan.skipped:
        return None
    rule = plan.recipe.rule_for(site.bias)
    return None if rule and rule.skip else site.bias


class _Layerwise:
    def __init__(
        self,
        job: CalibratedJob,
        shares: Mapping[str, Any],
        choose: Callable[[Layer], Choice],
        walk: Walk,
    ) -> None:
        self._job, self._shares, self._choose, self._walk = job, shares, choose, walk
        self._targets = job.plan.targets
        self._outcome = Outcome(job.plan, job.read)
        self._done, self._total = 0, sum(target.info.size for target in self._targets.values())

    def complete(self) -> Outcome:
        stages, obstacles = affordable_stages(self._walk)
        if not stages:
            self._outcome.warnings.append("no layer can be calibrated; all are pruned by magnitude")
        # These go first, so that the layers after them can make up for them.
        for name, obstacle in obstacles.items():
            self._prune_blindly(self._targets[name], obstacle)
        for stage in stages:
            self._prune_stage(stage)
        self._job.progress(self._total, self._total)
        return self._outcome

    def _prune_blindly(self, target: Target, obstacle: str) -> None:
        kernel = self._job.tensor(target.name)
        kept, threshold = select_by_size(target, kernel, self._shares.get(target.name))
        self._walk.substitute(target.name, zero_blocks(kept, kernel, target.grid))
        note = f"by magnitude: {obstacle}"
        self._outcome.keep(target, kept, threshold=threshold, method="magnitude", note=note)
        self._done += target.info.size

    def _prune_stage(self, stage: Stage) -> None:
        job, size = self._job, sum(self._targets[site.kernel].info.size for site in stage)

        def on_batch(done: int) -> None:
            """Gathering is about half of the work."""
            job.progress(self._done + size * done // len(job.batches) // 2, self._total)

        for site, observed in observe(job, self._walk, stage, on_batch).items():
            self._prune_site(site, observed)
        self._done += size
        job.progress(self._done, self._total)

    def _prune_site(self, site: Site, observed: Observed) -> None:
        job, target = self._job, self._targets[site.kernel]
        kernel, bias = job.tensor(site.kernel), free_bias(job.plan, site)
        share = self._shares.get(site.kernel)
        choice = self._choose(Layer(target, share, kernel, site.form, observed, bias is not None))
        if choice.fitted is None:
            pruned, bias = zero_blocks(choice.kept, kernel, target.grid), None
            self._walk.substitute(site.kernel, pruned)
        else:
            pruned = self._refit(site.kernel, choice.fitted)

        matrices, shift = site.form.matrices(widened(pruned)), 0.0
        if bias:
            shift, old = observed.moments.mean_residual(matrices), job.tensor(bias)
            self._refit(bias, narrowed(widened(old) + tf.reshape(shift, old.shape), old.dtype))
        self._outcome.keep(
            target,
            choice.kept,
            threshold=choice.threshold,
            method=choice.method,
            error=observed.relative_error(matrices, shift),
            note="bias refitted" if bias else None,
        )

    def _refit(self, name: str, values: tf.Tensor) -> tf.Tensor:
        self._outcome.refitted[name] = values
        self._walk.substitute(name, values)
        return values
