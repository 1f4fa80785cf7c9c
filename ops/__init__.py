"""Tensor ops on TensorFlow's CPU and GPU kernels, with gradients."""

from pruner.ops.expansion import expand_tensor, kronecker_product
from pruner.ops.layers import ExpandSize, ExtractVolumePatches, Tile
from pruner.ops.patches import extract_volume_patches, fold_volume_patches
from pruner.ops.pooling import block_pool
from pruner.ops.sliding import sliding_window
from pruner.ops.tiling import expand_size, tile, tile_axis

__all__ = [
    "ExpandSize",
    "ExtractVolumePatches",
    "Tile",
    "block_pool",
    "expand_size",
    "expand_tensor",
    "extract_volume_patches",
    "fold_volume_patches",
    "kronecker_product",
    "sliding_window",
    "tile",
    "tile_axis",
]
