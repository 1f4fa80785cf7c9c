"""Masks by plain loops and sorts in NumPy, sharing no code with the engine."""

import itertools
import math

import numpy as np

POOL = {"mean": np.mean, "max": np.max, "l2": lambda block: np.sqrt(np.mean(block**2))}


def canonical_indices(shape, layout):
    """For each place in [positions, inputs, outputs], the flat index of its weight."""
    groups = [[axis for axis, own in enumerate(layout) if own == letter] for letter in "sio"]
    indices = np.arange(math.prod(shape)).reshape(shape).transpose([*itertools.chain(*groups)])
    return indices.reshape([math.prod(shape[axis] for axis in group) for group in groups])


def blocks_of(weights, block=(1, 1), pooling="mean", layout=None):
    """Map each block's (position, input, output) to its score and its weights' flat indices."""
    indices = canonical_indices(weights.shape, layout or "s" * (weights.ndim - 2) + "io")
    wanted = (-1 if block[0] == -1 else 1, *block)
    dims = [size if dim == -1 else dim for dim, size in zip(wanted, indices.shape, strict=True)]
    score_type = np.float64 if weights.dtype == np.float64 else np.float32
    magnitudes = np.abs(weights.astype(np.float64)).ravel()
    blocks = {}
    for at in np.ndindex(*(-(-size // dim) for size, dim in zip(indices.shape, dims, strict=True))):
        members = indices[*(slice(n * d, n * d + d) for n, d in zip(at, dims, strict=True))].ravel()
        blocks[at] = (score_type(POOL[pooling](magnitudes[members])), members)
    return blocks


def expected_mask(weights, sparsity=None, threshold=None, pattern=None, balanced=False, **blocking):
    blocks = blocks_of(weights, **blocking)
    if threshold is not None:
        removed = [at for at, (score, _) in blocks.items() if score < type(score)(threshold)]
    else:
        kept, group = map(int, (pattern or "0:1").split(":"))
        rivals = {}
        for position, row, column in blocks:
            key = (position, row // group, column) if pattern else column if balanced else None
            rivals.setdefault(key, []).append((position, row, column))
        removed = []
        for members in rivals.values():
            count = max(len(members) - kept, 0) if pattern else round(sparsity * len(members))
            removed += sorted(members, key=lambda at: (blocks[at][0], at))[:count]
    mask = np.ones(weights.size, bool)
    for at in removed:
        mask[blocks[at][1]] = False
    return mask.reshape(weights.shape)
