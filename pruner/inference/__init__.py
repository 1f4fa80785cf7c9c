"""Turns a pruned model's zeros into a smaller and faster model."""
