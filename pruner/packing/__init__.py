"""Packed files: checkpoints stored without their zero blocks."""
