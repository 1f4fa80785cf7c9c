"""Reads and rewrites the files that Keras saves, without importing Keras."""
