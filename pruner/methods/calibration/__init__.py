"""Pruning guided by sample input, so that each layer's output stays close to what it was."""

from pruner.methods.calibration.layerwise import calibrate
from pruner.methods.outcome import Outcome
from pruner.models.keras.samples import read_samples

__all__ = ["Outcome", "calibrate", "read_samples"]
