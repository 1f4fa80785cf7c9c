"""Pruning guided by sample input, so that each layer's output stays close to what it was."""

from pruner.calibration.data import read_samples
from pruner.calibration.outcome import Outcome
from pruner.calibration.run import calibrate

__all__ = ["Outcome", "calibrate", "read_samples"]
