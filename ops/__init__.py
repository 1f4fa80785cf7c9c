"""Tensor ops on TensorFlow's CPU and GPU kernels, with gradients."""

from pruner.ops.expansion import expand_tensor
from pruner.ops.patches import extract_volume_patches, fold_volume_patches

__all__ = ["expand_tensor", "extract_volume_patches", "fold_volume_patches"]
