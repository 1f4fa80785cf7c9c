"""Keras layers that skip the zero blocks of their kernels, and converting a model to them."""
