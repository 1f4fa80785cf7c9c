"""Prunes a model's layers in order, so that each sees what pruning did to those before it."""

from collections.abc import Callable, Mapping
from contextlib import closing
from dataclasses import dataclass
from typing import Any, NamedTuple

import tensorflow as tf

from pruner.masks import zero_blocks
from pruner.masks.targets import select_by_importance
from pruner.methods.calibration.numbers import narrowed, widened
from pruner.methods.calibration.observation import Observed, Observer, weighted
from pruner.methods.context import CalibrationContext, Context
from pruner.methods.outcome import Outcome
from pruner.models.linear import LinearForm
from pruner.models.protocol import LinearOp
from pruner.recipes.plan import Plan, Target


class Choice(NamedTuple):
    method: str
    kept: tf.Tensor
    threshold: float | None
    fitted: tf.Tensor | None = None
    """The kernel, if its kept weights change. A free bias then follows."""
    note: str | None = None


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
        return select_by_importance(self.target, sizes, self.share)

    def weighted(self) -> tf.Tensor:
        return weighted(self.kernel, self.form, self.observed.moments.mean_squares())

    def pruned(self, choice: Choice) -> tf.Tensor:
        if choice.fitted is not None:
            return choice.fitted
        return zero_blocks(choice.kept, self.kernel, self.target.grid)

    def matrices(self, choice: Choice) -> tf.Tensor:
        return self.form.matrices(widened(self.pruned(choice)))


def prune_layerwise(
    context: CalibrationContext, shares: Mapping[str, Any], choose: Callable[[Layer], Choice]
) -> Outcome:
    outcome = Outcome(context.plan, context.read)
    context.progress.begin("Calibrating")
    with closing(context.model.sequential_pass(context.plan.targets, context.batches)) as walk:
        observer = Observer(context, walk)
        for name, seen in observer:
            target, share, biases = context.plan.targets[name], shares.get(name), {}
            if isinstance(seen, str):
                kept, threshold = select_by_importance(target, context.tensor(name), share)
                outcome.keep(target, kept, threshold=threshold, method="magnitude")
                outcome.notes[name] = f"by magnitude: {seen}"
            else:
                biases = _prune_site(context, outcome, choose, share, *seen)
            for changed in (name, *biases):
                walk.substitute(changed, outcome.updated(changed, context.tensor(changed)))
    outcome.warnings += observer.warnings()
    return outcome


def layer_at(context: Context, site: LinearOp, observed: Observed, share: Any) -> Layer:
    target, has_free_bias = (
        context.plan.targets[site.kernel],
        free_bias(context.plan, site) is not None,
    )
    return Layer(target, share, context.tensor(site.kernel), site.form, observed, has_free_bias)


def free_bias(plan: Plan, site: LinearOp) -> str | None:
    """The site's bias, unless it is pruned itself or a rule says to leave it alone."""
    if site.bias is None or site.bias not in plan.skipped:
        return None
    rule = plan.recipe.rule_for(site.bias)
    return None if rule and rule.skip else site.bias


def refitted_bias(
    context: Context, site: LinearOp, observed: Observed, matrices: tf.Tensor
) -> tuple[dict[str, tf.Tensor], Any]:
    """The new bias that goes with `matrices`, under its name if it is free, and its change."""
    if (name := free_bias(context.plan, site)) is None:
        return {}, 0.0
    shift, old = observed.moments.mean_residual(matrices), context.tensor(name)
    return {name: narrowed(widened(old) + tf.reshape(shift, old.shape), old.dtype)}, shift


def _prune_site(
    context: Context,
    outcome: Outcome,
    choose: Callable[[Layer], Choice],
    share: Any,
    site: LinearOp,
    observed: Observed,
) -> dict[str, tf.Tensor]:
    """Note the method's choice in `outcome`, and return the bias that was refitted with it."""
    layer, name = layer_at(context, site, observed, share), site.kernel
    choice = choose(layer)
    outcome.keep(layer.target, choice.kept, threshold=choice.threshold, method=choice.method)
    matrices, shift = layer.matrices(choice), 0.0
    bias: dict[str, tf.Tensor] = {}
    if choice.fitted is not None:
        bias, shift = refitted_bias(context, site, observed, matrices)
        outcome.refitted |= {name: choice.fitted, **bias}
    outcome.errors[name] = observed.relative_error(matrices, shift)
    if note := choice.note or ("bias refitted" if bias else None):
        outcome.notes[name] = note
    return bias
