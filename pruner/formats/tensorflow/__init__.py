"""Reads and rewrites the variables of TensorFlow checkpoints and SavedModels."""
