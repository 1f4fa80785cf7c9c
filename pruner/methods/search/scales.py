"""Puts the costs that were estimated for each layer on one scale, so that they can be compared.

A cost is the estimated squared error that removing some weights causes. Where it was weighted by
gradients, it is an error in the model's output. Otherwise it is an error in that layer's own output
or weights, and needs a factor before it can be set against another layer's.
"""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
import tensorflow as tf

from pruner.masks.arrays import on_host
from pruner.methods.context import CalibrationContext
from pruner.methods.validation import ValidationSet
from pruner.recipes.plan import BasePlan

Key = TypeVar("Key", bound=Hashable)
Weights = Mapping[str, tf.Tensor]


@dataclass(frozen=True)
class LayerEstimate:
    """How one layer's costs were estimated, with a change of known cost that can test them."""

    is_weighted: bool
    """Whether gradients have already put the costs on the scale of the model's output."""
    halved: Callable[[], Weights]
    """Returns its weights with the less important half set to zero."""
    cost_of_half: float
    """The estimated cost of that change, with nothing refitted."""
    cost_of_all: float
    """The same for setting all its weights to zero."""


def cost_scales(
    estimates: Mapping[Key, LayerEstimate],
    context: CalibrationContext[BasePlan],
    validation: ValidationSet,
) -> dict[Key, float]:
    """Return the factor for each layer's costs, or 0 for a layer with no effect on these samples.

    With gradients, every factor is 1. If a layer that does affect the output has no gradient, each
    layer is halved alone instead. Its factor is then the measured divergence of the model's outputs
    from the dense model's, divided by the cost that was estimated for that change.
    """

    def divergence_with(weights: Weights) -> float:
        values = {name: on_host(tensor) for name, tensor in weights.items()}
        return validation.divergence_of(context.model.with_values(values))

    def measured(estimate: LayerEstimate) -> float:
        halved = estimate.halved()
        if estimate.cost_of_half and (divergence := divergence_with(halved)):
            return _finite(divergence / estimate.cost_of_half)
        zeros = {name: tf.zeros_like(tensor) for name, tensor in halved.items()}
        return _finite(divergence_with(zeros) / (estimate.cost_of_all or 1))

    scales = {key: measured(each) for key, each in estimates.items() if not each.is_weighted}
    needs_measuring = any(scales.values())
    for key in estimates.keys() - scales.keys():
        scales[key] = measured(estimates[key]) if needs_measuring else 1.0
    return scales


def _finite(scale: float) -> float:
    return min(scale, float(np.finfo(np.float32).max))
