"""The batches that recovery trains on: small, shuffled, and with mixup for real-valued inputs."""

import itertools
from collections.abc import Iterator
from typing import Any, SupportsIndex

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from pruner.data.disk_list import DiskList
from pruner.data.runnable import Inputs

_STEPS_AN_EPOCH = 256
"""Batches are split until an epoch has this many, since more steps help more than larger ones."""
_FEWEST_SAMPLES = 8
_LONG_TEXT = 128  # tokens, which make one sample a batch of its own


class TrainingBatches:
    """Small batches in a seeded order, read from disk as they are needed.

    They are made by splitting `batches`. `fixed_size` is the batch size, if the model takes only
    one. The length is the number of steps in an epoch.
    """

    def __init__(self, batches: DiskList, fixed_size: int | None) -> None:
        self._batches = batches
        shapes = [tf.nest.flatten(batch)[0].shape for batch in batches]
        is_text = tf.nest.flatten(batches[0])[0].dtype.kind in "iu" and len(shapes[0]) == 2
        fewest = 1 if is_text and shapes[0][1] >= _LONG_TEXT else _FEWEST_SAMPLES
        size = fixed_size or max(sum(shape[0] for shape in shapes) // _STEPS_AN_EPOCH, fewest)
        self._parts = [
            (index, rows)
            for index, shape in enumerate(shapes)
            for rows in np.array_split(np.arange(shape[0]), max(shape[0] // size, 1))
        ]

    def __len__(self) -> int:
        return len(self._parts)

    def __iter__(self) -> Iterator[Inputs]:
        """Yield batches for ever. Each call yields the same ones, so runs can be compared."""
        random = np.random.default_rng(0)
        for _ in itertools.count():
            for at in random.permutation(len(self._parts)):
                yield self._mixup(self._part(at), self._part(random.integers(len(self))), random)

    def _part(self, at: SupportsIndex) -> Inputs:
        index, rows = self._parts[at]
        return tf.nest.map_structure(lambda x: x[rows], self._batches[index])

    def _mixup(self, batch: Inputs, other: Inputs, random: np.random.Generator) -> Inputs:
        """Blend each sample with one of `other`. The dense model gives a target for any input."""
        pairs = list(zip(tf.nest.flatten(batch), tf.nest.flatten(other), strict=True))
        if not all(_can_blend(a, b) for a, b in pairs):
            return batch
        count = len(pairs[0][0])
        shares, partners = (
            random.beta(0.4, 0.4, count),
            random.integers(len(pairs[0][1]), size=count),
        )
        blended = [
            (a + (b[partners] - a) * shares.reshape(-1, *[1] * (a.ndim - 1))).astype(a.dtype)
            for a, b in pairs
        ]
        return tf.nest.pack_sequence_as(batch, blended)


def _can_blend(a: NDArray[Any], b: NDArray[Any]) -> bool:
    """Whole numbers may be token ids, whatever their type."""
    return a.dtype.kind == "f" and a.shape[1:] == b.shape[1:] and bool(np.any(a % 1))
