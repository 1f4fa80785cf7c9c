"""Wanda (Sun et al., arXiv 2306.11695): scores each weight times the size of its input."""

from pruner.methods.calibration.allocation import allocate_by_wanda_scores
from pruner.methods.calibration.layerwise import Choice, Layer, prune_layerwise
from pruner.methods.context import CalibrationContext
from pruner.methods.outcome import Outcome
from pruner.recipes.plan import Plan


def prune(context: CalibrationContext[Plan]) -> Outcome:
    """Mask the blocks with the lowest Wanda scores, layer by layer. No weight is refitted."""
    return prune_layerwise(context, allocate_by_wanda_scores(context), _choose)


def _choose(layer: Layer) -> Choice:
    return Choice("wanda", *layer.select(layer.wanda_scores()))
