"""Sample data, from the forms in which people have it to checked batches on disk."""

from pruner.data.loading import load_samples
from pruner.data.samples import Samples, hold_out, thinned

__all__ = ["Samples", "hold_out", "load_samples", "thinned"]
