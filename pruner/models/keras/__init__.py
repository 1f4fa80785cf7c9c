"""Runs, calibrates, shrinks and trains Keras models, whether they come from memory or a file."""
