"""Tensor ops on TensorFlow's CPU and GPU kernels, with gradients."""
