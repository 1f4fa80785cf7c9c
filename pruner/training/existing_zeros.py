"""Tells the zeros of an earlier pruning, which training holds, from those that are free to move."""

from typing import Any

import keras
import numpy as np
from numpy.typing import NDArray

_MOST_ZEROS_BY_CHANCE = 0.001  # of a kernel; float16 rounds about one weight in a million to zero


def is_already_pruned(variable: Any, values: NDArray[Any], keep_zeros: bool) -> bool:
    """With `keep_zeros`, any zero counts, but for those of a kernel that was initialised so."""
    nonzero = int(np.count_nonzero(values != 0))
    if keep_zeros or nonzero == 0:
        return nonzero > 0
    by_chance = values.size - nonzero <= _MOST_ZEROS_BY_CHANCE * values.size
    is_clipped = isinstance(variable.constraint, keras.constraints.NonNeg)
    is_identity = nonzero <= max(values.shape) and len(np.unique(values[values != 0])) == 1
    return not (by_chance or is_clipped or is_identity)
