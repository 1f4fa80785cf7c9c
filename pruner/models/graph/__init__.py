"""What Keras models and SavedModels share, once they are one TensorFlow graph."""
