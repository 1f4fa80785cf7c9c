"""One batch as a metric sees it: a model's outputs, the labels, and which positions are padding."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from pruner.data.batches import Batch
from pruner.data.request import DECODER_TOKENS, MASK, TOKENS
from pruner.data.runnable import InputSpec

Array = NDArray[Any]


@dataclass(frozen=True)
class Predictions:
    batch: Batch
    outputs: list[Array]
    """The main output comes first."""
    real_positions: NDArray[np.bool_] | None
    """Of shape [samples, tokens], and False at padding. None if the batch marks no padding."""
    output_names: Sequence[str] = ()
    """One for each output, if they are known."""

    @property
    def output(self) -> Array:
        return self.outputs[0]

    @property
    def labels(self) -> Array:
        """The labels of the main output."""
        return main_labels(self.labels_of_output(self.batch.labels, 0))

    @property
    def tokens(self) -> Array:
        return input_tokens(self.batch)

    def of_output(self, index: int) -> Self:
        """Return a view with only this output, and its labels if each output has some."""
        batch = self.batch._replace(labels=self.labels_of_output(self.batch.labels, index))
        return replace(self, batch=batch, outputs=[self.outputs[index]], output_names=())

    def labels_of_output(self, labels: Any, index: int) -> Any:
        """Pick one output's labels from a dict by the outputs' names, or a list with one for each.

        Any other labels are those of the main output.
        """
        if isinstance(labels, dict) and labels.keys() & set(self.output_names):
            return labels.get(self.output_names[index])
        if isinstance(labels, list | tuple) and len(labels) == len(self.outputs):
            return labels[index]
        return None if index else labels

    def is_real(self, output: Array, shape: tuple[int, ...]) -> NDArray[np.bool_]:
        """Return a mask of `shape` that is False at padding, if `output` has a row for each token.

        `shape` is that of `output`, with or without its last axis.
        """
        mask = self.real_positions
        if mask is None or output.ndim < 3 or mask.shape != output.shape[:2]:
            return np.ones(shape, bool)
        return np.broadcast_to(mask.reshape(mask.shape + (1,) * (len(shape) - 2)), shape)

    def sum_by_sample(self, values: Array) -> Array:
        """Return the sum of each sample's values. Values with no batch axis are shared evenly."""
        size = self.batch.size
        if values.shape[:1] == (size,):
            return np.asarray(values.reshape(size, -1).sum(axis=1, dtype=np.float64))
        return np.full(size, values.sum(dtype=np.float64) / size)


def with_decoder_tokens(batch: Batch, spec: InputSpec) -> Batch:
    """Let an encoder-decoder predict the labels, as it does when transformers computes its loss."""
    inputs, labels = batch.inputs, batch.labels
    has_tokens = isinstance(labels, np.ndarray) and labels.ndim == 2 and labels.dtype.kind in "iu"
    if not (spec.decoder_tokens and has_tokens) or DECODER_TOKENS in inputs:
        return batch
    return batch._replace(inputs={**inputs, DECODER_TOKENS: spec.decoder_tokens(labels)})


def real_positions(batch: Batch, spec: InputSpec, output: Array) -> NDArray[np.bool_] | None:
    """Return which rows of the main output are not padding, by the model or by the batch's mask."""
    if output.ndim >= 3 and spec.real_positions:
        found = spec.real_positions(batch.inputs)
        if found is not None:
            return found
    inputs = batch.inputs if isinstance(batch.inputs, dict) else {}
    mask = inputs.get(f"decoder_{MASK}" if DECODER_TOKENS in inputs else MASK)
    return None if mask is None else np.asarray(mask != 0)


def input_tokens(batch: Batch) -> Array:
    return np.asarray(batch.inputs[TOKENS] if isinstance(batch.inputs, dict) else batch.inputs)


def main_labels(labels: Any) -> Array:
    return np.asarray(tf.nest.flatten(labels)[0])


def is_numeric(array: Array) -> bool:
    return array.dtype.kind not in "OSU"


def is_broken(output: Array) -> NDArray[np.bool_]:
    """Mark NaN and infinity. Minus infinity is valid, as the logit of an impossible class."""
    return ~(output < np.inf)
