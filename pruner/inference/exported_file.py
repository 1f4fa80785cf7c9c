"""An exported file, loaded in its runtime, which can be evaluated and timed like a model."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from pruner.data.batches import filled_batches, run_in_batches_of
from pruner.data.runnable import Inputs, Runnable, Task
from pruner.errors import PrunerError
from pruner.inference.sources import declared_output_names
from pruner.inference.sources.protocol import Arrays, with_tokenizer_defaults


class FileInput(NamedTuple):
    dtype: Any
    """The NumPy type of its real values, which is float32 for a quantized input."""
    shape: tuple[int | None, ...]
    """None stands for an axis that may have any size."""


class ExportedFile(ABC):
    """A `Runnable` that takes the batches of the model `like`. Each runtime has a subclass.

    The file is read when this is made, and may then be moved or deleted.
    """

    threads: int

    def __init__(
        self,
        path: Path,
        like: Runnable,
        inputs: Mapping[str, FileInput],
        timed_batch_size: int | None = None,
    ) -> None:
        """A file that takes any batch is timed on `timed_batch_size` rows at a time, if given."""
        self.path, self.size = path, path.stat().st_size
        self.task: Task = like.task
        self.inputs, self._output_names = inputs, declared_output_names(like)
        sizes = (entry.shape[0] for entry in inputs.values() if entry.shape)
        self.fixed_batch_size = max(filter(None, sizes), default=None)
        """The only batch size that the file takes, if it has one. `run` takes any."""
        timed = self.fixed_batch_size or timed_batch_size
        self.input_spec = replace(like.input_spec, batch_size=timed)

    def run(self, inputs: Inputs) -> list[NDArray[Any]]:
        """Return the outputs for a batch, the main one first, as real values."""
        return run_in_batches_of(self.fixed_batch_size, self._run_in_order, self._feed(inputs))

    def seconds(self, inputs: Inputs) -> float:
        """Run a batch, and return the time that the runtime took, without our work around it."""
        feed, size = self._feed(inputs), self.input_spec.batch_size
        return sum(map(self._time_named, filled_batches(feed, size) if size else [feed]))

    @abstractmethod
    def run_named(self, feed: Arrays) -> Arrays:
        """Call the runtime once, and return the outputs in the file's order."""

    @abstractmethod
    def _time_named(self, feed: Arrays) -> float:
        """Call the runtime once, and return the seconds that it took."""

    def _run_in_order(self, feed: Arrays) -> list[NDArray[Any]]:
        """Other exporters order a model's outputs in their own ways, so names go first."""
        outputs = self.run_named(feed)
        names = self._output_names if {*self._output_names} == {*outputs} else outputs
        return [outputs[name] for name in names]

    def _feed(self, inputs: Inputs) -> Arrays:
        """Give each of the file's inputs its array from a batch, by name or else by position."""
        arrays, spec = tf.nest.flatten(inputs), self.input_spec
        if isinstance(inputs, Mapping):
            given = with_tokenizer_defaults(inputs)
        else:
            given = dict(zip(tf.nest.flatten(spec.names), arrays, strict=False))
        # Keras numbers unnamed inputs anew in each process. Optional inputs have no fixed order.
        has_order = len(arrays) == len(self.inputs) and not (spec.optional_names and arrays[1:])
        if has_order and given.keys().isdisjoint(self.inputs):
            given = dict(zip(self.inputs, arrays, strict=True))
        if not given.keys() >= self.inputs.keys():
            raise PrunerError(
                f"{self.path.name} takes the inputs {[*self.inputs]}, but the samples have "
                f"{[*given]}"
            )
        return {name: self._fitted(name, given[name]) for name in self.inputs}

    def _fitted(self, name: str, values: NDArray[Any]) -> NDArray[Any]:
        dtype, shape = self.inputs[name]
        if shape and not tf.TensorShape([None, *shape[1:]]).is_compatible_with(values.shape):
            raise PrunerError(
                f"input {name!r} of {self.path.name} has the shape {shape}, but a batch of the "
                f"samples has {values.shape}"
            )
        return np.ascontiguousarray(values, dtype)
