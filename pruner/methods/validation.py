"""Measures, without labels, how far an edited model's outputs lie from the dense model's."""

from contextlib import closing
from functools import cached_property

import numpy as np
import tensorflow as tf

from pruner.data import Samples, thinned
from pruner.data.disk_list import DiskList
from pruner.data.runnable import Runnable
from pruner.evaluation.predictions import padding_masks
from pruner.methods.divergence import divergence

_MOST_BATCHES = 6
_MOST_OUTPUT_VALUES = 1 << 25


class ValidationSet:
    """A few batches that no weight is fitted to, with the dense model's outputs for them."""

    def __init__(self, dense: Runnable, samples: Samples) -> None:
        self._dense, self._samples, self._disk = dense, samples, DiskList()

    def divergence_of(self, other: Runnable) -> float:
        """Return the mean divergence of `other`: 0 if no output differs, and infinity for NaN."""
        values = []
        for inputs, dense, masks in self._batches:
            found = other.run(inputs)
            is_same = all(map(np.array_equal, dense, found))
            values.append(0 if is_same else divergence(self._dense.task, dense, found, masks))
        return abs(float(np.nan_to_num(np.mean(values), nan=np.inf)))

    def close(self) -> None:
        self._disk.close()

    @cached_property
    def _batches(self) -> DiskList:
        """Each batch's inputs, dense outputs and padding mask, computed only when needed."""
        first = self._samples.inputs[0]
        values = sum(y.size for y in self._dense.run(first))
        batches = int(np.clip(_MOST_OUTPUT_VALUES // values, 1, _MOST_BATCHES))
        with closing(thinned(self._samples, batches * len(tf.nest.flatten(first)[0]))) as few:
            for inputs in few.inputs:
                outputs = self._dense.run(inputs)
                masks = padding_masks(inputs, self._dense.input_spec, outputs)
                self._disk.append((inputs, outputs, masks))
        return self._disk
