"""Erdős-Rényi-Kernel allocation (Evci et al., 2020): small tensors stay denser."""

from collections.abc import Sequence

from pruner.weights.layout import Grid


def erk_sparsities(tensors: Sequence[tuple[tuple[int, ...], Grid]], sparsity: float) -> list[float]:
    """Keep weights in proportion to inputs + outputs + spatial sizes, and at most all of them."""
    sizes = [grid.weights for _, grid in tensors]
    claims = [_claim(shape, grid) for shape, grid in tensors]
    to_keep, claimed = (1 - sparsity) * sum(sizes), sum(claims)
    result = [0.0] * len(tensors)
    # Those that would exceed their size come first, and leave the excess to the rest.
    for at in sorted(range(len(tensors)), key=lambda at: sizes[at] / claims[at]):
        kept = min(sizes[at], to_keep * claims[at] / claimed)
        result[at] = min(1.0, 1 - kept / sizes[at])
        to_keep, claimed = to_keep - kept, claimed - claims[at]
    return result


def _claim(shape: tuple[int, ...], grid: Grid) -> int:
    spatial = (size for size, letter in zip(shape, grid.layout, strict=True) if letter == "s")
    return sum(spatial) + sum(grid.view[1:])
