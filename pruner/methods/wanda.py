"""Scores each weight times the size of its input (Sun et al., arXiv 2306.11695)."""

from pruner.methods.calibration.layerwise import Choice, Layer, prune_layerwise
from pruner.methods.calibration.sharing import calibrated_shares
from pruner.methods.job import CalibratedJob
from pruner.methods.outcome import Outcome


def prune(job: CalibratedJob) -> Outcome:
    return prune_layerwise(job, calibrated_shares(job), choose)


def choose(layer: Layer) -> Choice:
    return Choice("wanda", *layer.select(layer.weighted()))
