"""Score, select, expand: the one path from weights to a mask.

Every step takes tensors, and runs eagerly, in a graph or under XLA with the same result.
"""

from pruner.masks.allocation import allocate
from pruner.masks.blocks import expand_blocks, score_blocks, zero_blocks
from pruner.masks.compute import compute_mask
from pruner.masks.ranking import local_mapper
from pruner.masks.selection import lowest_kept, select_blocks, threshold_of

__all__ = [
    "allocate",
    "compute_mask",
    "expand_blocks",
    "local_mapper",
    "lowest_kept",
    "score_blocks",
    "select_blocks",
    "threshold_of",
    "zero_blocks",
]
