"""Live Keras models."""
