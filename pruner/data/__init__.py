"""Reads sample data, from files or Python objects, into checked batches that are kept on disk."""

from pruner.data.loading import load_samples
from pruner.data.samples import Samples, hold_out, thinned

__all__ = ["Samples", "hold_out", "load_samples", "thinned"]
