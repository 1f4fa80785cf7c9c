"""Trains a pruned model's kept weights to match the dense model, without labels."""

from pruner.methods.recovery.tuning import recover

__all__ = ["recover"]
