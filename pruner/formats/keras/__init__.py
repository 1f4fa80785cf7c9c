"""The files that Keras saves, read without Keras."""
