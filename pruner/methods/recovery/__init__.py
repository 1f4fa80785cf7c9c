"""Recovery: distils the dense model into the pruned one's kept weights, without labels."""

from pruner.methods.recovery.training import recover

__all__ = ["recover"]
