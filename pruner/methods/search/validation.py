"""Measures how much a change harms a model's outputs, without labels."""

from collections.abc import Mapping
from contextlib import closing

import numpy as np
import tensorflow as tf

from pruner.data import Samples, thinned
from pruner.data.disk_list import DiskList
from pruner.masks.arrays import on_host
from pruner.methods.divergence import divergence
from pruner.models.protocol import Model

_MOST_BATCHES = 6
_MOST_OUTPUT_VALUES = 1 << 25


class Probe:
    """A few of the samples, with the dense model's outputs for them."""

    def __init__(self, model: Model, samples: Samples) -> None:
        self._model, self._pairs = model, DiskList()
        first = samples.inputs[0]
        values = sum(y.size for y in model.run(first))
        batches = np.clip(_MOST_OUTPUT_VALUES // values, 1, _MOST_BATCHES)
        with closing(thinned(samples, int(batches) * len(tf.nest.flatten(first)[0]))) as few:
            for inputs in few.inputs:
                self._pairs.append((inputs, model.run(inputs)))

    def harm_of(self, other: Model) -> float:
        task = self._model.task
        harms = [float(divergence(task, dense, other.run(x))) for x, dense in self._pairs]
        return max(float(np.nan_to_num(np.mean(harms), nan=np.inf)), 1e-12)

    def harm_with(self, weights: Mapping[str, tf.Tensor]) -> float:
        values = {name: on_host(tensor) for name, tensor in weights.items()}
        return self.harm_of(self._model.with_values(values))

    def close(self) -> None:
        self._pairs.close()
