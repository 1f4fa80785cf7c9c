"""Depth pruning: chooses the residual layers to drop, by their measured effect on the outputs."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import islice

from pruner.errors import RecipeError
from pruner.methods.context import CalibrationContext
from pruner.methods.multiplications import multiplications_per_weight
from pruner.methods.outcome import Outcome
from pruner.methods.validation import ValidationSet
from pruner.models.protocol import as_shrinkable, config_obstacle
from pruner.recipes.shrinking import ONNX_HAS_NO_CONFIG, ShrinkPlan
from pruner.weights.residual_layers import ResidualLayer

Shrink = Callable[[CalibrationContext[ShrinkPlan]], Outcome]


def dropping_order(
    context: CalibrationContext[ShrinkPlan], validation: ValidationSet
) -> Iterator[ResidualLayer]:
    """Yield the residual layers that can be dropped, the best one to drop first.

    The best one gives the least divergence from the dense model's outputs for each multiplication
    saved. Each is measured with the earlier ones gone, since two neighbours that are cheap alone
    are often costly together. A layer that the samples do not run is never chosen.
    """
    plan, model = context.plan, as_shrinkable(context.model)
    savings, left = _multiplications(context), plan.droppable
    dropped: list[str] = []
    while left:
        context.progress.begin(f"Choosing layer {len(dropped) + 1} to drop")
        prices = {}
        for layer in left:
            names = [*dropped, layer.name]
            divergence = validation.divergence_of(model.skipping(names))
            if divergence or savings[layer.name]:
                prices[layer] = divergence / max(sum(savings[name] for name in names), 1)
            context.progress.update(left.index(layer) + 1, len(left))
        storable = (
            layer
            for layer in sorted(prices, key=prices.__getitem__)
            if not (plan.has_config and config_obstacle(model, [*dropped, layer.name]))
        )
        if (best := next(storable, None)) is None:
            return
        dropped.append(best.name)
        left = [layer for layer in prices if layer is not best]
        yield best


def with_layers_chosen(
    context: CalibrationContext[ShrinkPlan], validation: ValidationSet
) -> CalibrationContext[ShrinkPlan]:
    """If the recipe gives a number of layers to drop, return a context whose plan names them."""
    count = context.plan.recipe.drop_layers
    if not isinstance(count, int):
        return context
    layers = list(islice(dropping_order(context, validation), count))
    if len(layers) < count:
        hint = f". {ONNX_HAS_NO_CONFIG}" if context.plan.has_config else ""
        raise RecipeError(f"drop_layers: at most {len(layers)} of the layers can go together{hint}")
    return replace(context, plan=context.plan.dropping(layers))


def shrink_with_best_refit(
    context: CalibrationContext[ShrinkPlan], shrink: Shrink, validation: ValidationSet
) -> Outcome:
    """Shrink, and refit the layers after a dropped one only if that lowers the divergence."""
    plan = context.plan
    if not plan.dropped or plan.refits_later_layers is not None:
        return shrink(context)
    plans = (replace(plan, refits_later_layers=choice) for choice in (False, True))
    return min(
        (shrink(replace(context, plan=variant)) for variant in plans),
        key=lambda outcome: validation.divergence_of(outcome.applied_to(context.model)),
    )


def _multiplications(context: CalibrationContext[ShrinkPlan]) -> dict[str, int]:
    """Return each droppable layer's multiplications in a batch. It has none if it is not run."""
    sizes = {info.name: info.size for info in context.plan.tensors if info.role == "kernel"}
    layers = context.plan.droppable
    kernels = [name for name in sizes if any(name in layer.tensors for layer in layers)]
    rows = multiplications_per_weight(context.model, kernels, context.batches)
    return {
        layer.name: sum(sizes[name] * rows[name] for name in layer.tensors & rows.keys())
        for layer in layers
    }
