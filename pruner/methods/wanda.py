"""Scores each weight times the size of its input (Sun et al., arXiv 2306.11695)."""

from pruner.methods.calibration.layerwise import Choice, Layer, prune_layerwise
from pruner.methods.calibration.sharing import calibrated_shares
from pruner.methods.context import CalibrationContext
from pruner.methods.outcome import Outcome


def prune(context: CalibrationContext) -> Outcome:
    return prune_layerwise(context, calibrated_shares(context), choose)


def choose(layer: Layer) -> Choice:
    return Choice("wanda", *layer.select(layer.weighted()))
