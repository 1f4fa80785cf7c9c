"""Finds which of a model's weights a tensor of its LiteRT file was made from."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

_COLUMNS = 16
_LEAST_AGREEMENT = 0.7


class WeightNames:
    """Recognizes a model's weights in a converted file by the signs of their values.

    The converter drops names, and scales each output channel when it quantizes or folds a batch
    norm. Scaling keeps or flips all the signs of a channel together, so their pattern survives.
    """

    def __init__(self, weights: Iterable[tuple[str, NDArray[Any]]]) -> None:
        self._signs_by_size: dict[int, dict[str, NDArray[np.int8]]] = defaultdict(dict)
        for name, values in weights:
            if values.ndim > 1:
                self._signs_by_size[values.size][name] = _signs(values)

    def find(self, kernel: NDArray[Any]) -> str | None:
        """Return the name of `kernel`, whose axes are in Keras's order, or None if none matches."""
        outputs = next((size for size in reversed(kernel.shape) if size > 1), 1)
        signs = _signs(kernel).reshape(-1, outputs)
        fullest = np.argsort(np.count_nonzero(signs, axis=0))[-_COLUMNS:]
        probe = signs[:, fullest]
        agreements = {
            name: np.abs((probe * other.reshape(signs.shape)[:, fullest]).sum(axis=0)).sum()
            for name, other in self._signs_by_size[kernel.size].items()
        }
        best = max(agreements, key=agreements.__getitem__, default=None)
        if best is None or agreements[best] <= _LEAST_AGREEMENT * np.count_nonzero(probe):
            return None
        return best


def _signs(values: NDArray[Any]) -> NDArray[np.int8]:
    return (values > 0).astype(np.int8) - (values < 0)
