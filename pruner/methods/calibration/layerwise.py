"""Carries out a plan on a live model, layer by layer, without changing the model."""

from collections.abc import Callable, Mapping
from contextlib import closing, nullcontext
from dataclasses import replace
from typing import Any

import keras
import tensorflow as tf

from pruner.masks import allocate, survey_of, zero_blocks
from pruner.masks.arrays import on_host
from pruner.methods.calibration import selection
from pruner.methods.calibration.observation import (
    Observed,
    Observer,
    Stage,
    dense_mean_squares,
    plan_stages,
    widened,
)
from pruner.methods.calibration.solver import LeastSquares
from pruner.methods.magnitude import score_target, scores_from, select_by_size
from pruner.methods.outcome import Outcome
from pruner.models.graph.replay import Replay
from pruner.models.keras.samples import spool_batches
from pruner.models.keras.tracing import Trace
from pruner.models.keras.weights import ModelWeight
from pruner.models.linear import LinearForm, linear_form, output_bias
from pruner.models.spool import Spool
from pruner.recipes.plan import Plan, Target
from pruner.reporting.build import describe, final_report
from pruner.reporting.progress import Progress, progress_bar
from pruner.reporting.report import Report, TensorReport

MOST_FEATURES = 16_384
"""A layer's statistics grow with the square of its inputs: 1 GiB a matrix at this size."""


def calibrate(
    model: keras.Layer,
    weights: Mapping[str, ModelWeight],
    plan: Plan,
    data: Any,
    progress: Progress | None = None,
) -> Outcome:
    """Work out `plan` by its recipe's method.

    `progress` is called with the number of weights done and their total, in place of a bar.
    """
    bar = nullcontext(progress) if progress else progress_bar("Calibrating")
    with bar as advance, closing(Spool()) as batches:
        specs = spool_batches(data, batches)
        return _Run(model, weights, plan, specs, batches).complete(advance)


class _Run:
    def __init__(
        self,
        model: keras.Layer,
        weights: Mapping[str, ModelWeight],
        plan: Plan,
        specs: Any,
        batches: Spool,
    ) -> None:
        self._weights, self._plan, self._batches = weights, plan, batches
        self._method = plan.recipe.method or "reconstruct"
        for name, target in plan.targets.items():
            score_target(target, self._kernel(name))  # Refuses NaN before the slow part.

        forms = {name: form for name in plan.targets if (form := linear_form(weights[name]))}
        self._trace = Trace(model, specs, {name: weights[name] for name in forms})
        self._obstacles = {
            name: obstacle
            for name in plan.targets
            if (obstacle := self._obstacle(name, forms.get(name)))
        }
        self._forms = {name: form for name, form in forms.items() if name not in self._obstacles}
        self._stages = plan_stages(self._trace, weights, self._forms)
        self._shares = self._allocate()
        self._rows: dict[str, TensorReport] = {}
        self._kept: dict[str, tf.Tensor] = {}
        self._refitted: dict[str, tf.Variable] = {}

    def complete(self, progress: Progress) -> Outcome:
        total = sum(target.info.size for target in self._plan.targets.values())
        with closing(Observer(self._trace, self._stages, self._batches)) as observer:
            # These go first, so that the layers after them can make up for them.
            for name, obstacle in self._obstacles.items():
                self._prune_blindly(self._plan.targets[name], obstacle, observer.replay)
            for stage in self._stages:
                self._prune_stage(stage, observer, lambda done: progress(done, total))
        progress(total, total)
        return Outcome(self._plan, self._report(), self._kept, self._refitted)

    def _obstacle(self, name: str, form: LinearForm | None) -> str | None:
        layer = self._weights[name].layer
        if getattr(layer, "lora_enabled", False):
            return "it has a LoRA adapter"
        if form is None:
            return f"{type(layer).__name__} cannot be calibrated"
        if form.groups * form.features**2 > MOST_FEATURES**2:
            return f"{form.groups * form.features:,} inputs are too many to calibrate"
        return self._trace.obstacle(name)

    def _allocate(self) -> dict[str, Any]:
        plan = self._plan
        if plan.recipe.allocation != "global" or self._method == "magnitude":
            return allocate(plan, survey_of(scores_from(self._kernel)))
        mean_squares = dense_mean_squares(self._trace, self._stages, self._batches)

        def relative_scores(target: Target) -> tf.Tensor:
            """Layers' outputs differ in scale, so a block counts by its share of its own layer."""
            name, sizes = target.name, widened(self._kernel(target.name))
            if name in self._forms:
                sizes = selection.weighted(sizes, self._forms[name], mean_squares[name])
            return tf.math.divide_no_nan(score_target(target, sizes), tf.norm(sizes))

        return allocate(plan, survey_of(relative_scores))

    def _prune_blindly(self, target: Target, obstacle: str, replay: Replay) -> None:
        kernel = self._kernel(target.name)
        kept, threshold = self._select(target, kernel)
        replay.substitute(
            self._weights[target.name].variable, zero_blocks(kept, kernel, target.grid)
        )
        note = f"by magnitude: {obstacle}"
        self._record(target, kept, threshold=threshold, method="magnitude", note=note)

    def _prune_stage(
        self, stage: Stage, observer: Observer, advance: Callable[[int], None]
    ) -> None:
        start, size = self._weights_done(), sum(weight.info.size for weight in stage.weights)
        # Gathering is about half of the work.
        found = observer.moments(
            stage, lambda n: advance(start + size * n // len(self._batches) // 2)
        )
        for name, observed in found.items():
            prune = self._reconstruct if self._method == "reconstruct" else self._mask
            prune(self._plan.targets[name], observed, observer.replay)
        advance(self._weights_done())

    def _mask(self, target: Target, observed: Observed, replay: Replay) -> None:
        """Remove blocks by magnitude or by Wanda's score, and leave the others as they are."""
        form = self._forms[target.name]
        kernel = sizes = self._kernel(target.name)
        if self._method == "wanda":
            sizes = selection.weighted(kernel, form, observed.moments.mean_squares())
        kept, threshold = self._select(target, sizes)
        pruned = zero_blocks(kept, kernel, target.grid)
        replay.substitute(self._weights[target.name].variable, pruned)
        error = observed.relative_error(form.matrices(widened(pruned)))
        self._record(target, kept, threshold=threshold, method=self._method, error=error)

    def _reconstruct(self, target: Target, observed: Observed, replay: Replay) -> None:
        name, weight = target.name, self._weights[target.name]
        form, kernel, bias = self._forms[name], self._kernel(name), self._bias_to_refit(weight)
        moments = observed.moments if bias else observed.moments.about_zero()
        if target.options.threshold is None:
            share, threshold = self._shares.get(name), None
            kept, fitted = selection.reconstruct(target, share, kernel, form, moments)
        else:
            sizes = selection.weighted(kernel, form, moments.mean_squares())
            kept, threshold = self._select(target, sizes)
            dense = form.matrices(widened(kernel))
            problem = LeastSquares.damped(moments, dense)
            fitted = selection.refit(target, kept, kernel, form, problem, dense)
        self._refitted[name] = replay.substitute(weight.variable, fitted)

        matrices, shift, note = form.matrices(widened(fitted)), 0.0, None
        if bias:
            shift, note = moments.mean_residual(matrices), "bias refitted"
            old = self._kernel(bias.info.name)
            new = selection.narrowed(widened(old) + tf.reshape(shift, old.shape), old.dtype)
            self._refitted[bias.info.name] = replay.substitute(bias.variable, new)
        error = observed.relative_error(matrices, shift)
        self._record(
            target, kept, threshold=threshold, method="reconstruct", error=error, note=note
        )

    def _bias_to_refit(self, weight: ModelWeight) -> ModelWeight | None:
        variable = output_bias(weight)
        for name, bias in self._weights.items():
            if bias.variable is variable and name in self._plan.skipped:
                rule = next((rule for rule in self._plan.recipe.rules if rule.matches(name)), None)
                return None if rule and rule.skip else bias
        return None

    def _select(self, target: Target, sizes: tf.Tensor) -> tuple[tf.Tensor, float | None]:
        return select_by_size(target, sizes, self._shares.get(target.name))

    def _record(self, target: Target, kept: tf.Tensor, **details: object) -> None:
        self._kept[target.name] = kept
        self._rows[target.name] = describe(target, on_host(kept), **details)

    def _report(self) -> Report:
        plan = self._plan
        biases = dict.fromkeys(self._refitted.keys() - plan.targets.keys(), "refitted, not pruned")
        unused = [] if self._stages else ["no layer can be calibrated; all are pruned by magnitude"]
        plan = replace(plan, skipped=plan.skipped | biases, warnings=(*plan.warnings, *unused))
        return final_report(plan, self._rows)

    def _kernel(self, name: str) -> tf.Tensor:
        return tf.convert_to_tensor(self._weights[name].variable.value)

    def _weights_done(self) -> int:
        return sum(row.weights for row in self._rows.values())
