"""Tensor ops on TensorFlow's CPU and GPU kernels, with gradients."""

from pruner.ops.expansion import expand_tensor

__all__ = ["expand_tensor"]
