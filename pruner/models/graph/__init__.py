"""Runs and calibrates a model as one TensorFlow graph. Keras models and SavedModels share this."""
