"""Block-sparse pruning for TensorFlow and Keras 3."""
