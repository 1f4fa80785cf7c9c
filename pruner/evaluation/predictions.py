"""One batch as a metric sees it: a model's outputs, the labels, and which positions are padding."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from pruner.data.batches import Batch
from pruner.data.request import DECODER_TOKENS, MASK, TOKENS
from pruner.data.runnable import Inputs, InputSpec, PaddingMasks

Array = NDArray[Any]


@dataclass(frozen=True)
class Predictions:
    batch: Batch
    outputs: list[Array]
    """The main output comes first."""
    padding_masks: PaddingMasks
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
        return type(self)(batch, [self.outputs[index]], [self.padding_masks[index]])

    def labels_of_output(self, labels: Any, index: int) -> Any:
        """Pick one output's labels from a dict by the outputs' names, or a list with one for each.

        Any other labels are those of the main output.
        """
        if isinstance(labels, dict) and labels.keys() & set(self.output_names):
            return labels.get(self.output_names[index])
        if isinstance(labels, list | tuple) and len(labels) == len(self.outputs):
            return labels[index]
        return None if index else labels

    def is_real(self, shape: tuple[int, ...], index: int = 0) -> NDArray[np.bool_]:
        """Return a mask of `shape` that is False at the padding of the output `index`.

        `shape` is that of the output, with or without its last axis.
        """
        mask = self.padding_masks[index]
        if mask is None or mask.shape != shape[:2]:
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


def padding_masks(inputs: Inputs, spec: InputSpec, outputs: Sequence[Array]) -> PaddingMasks:
    """Return the mask of each output, from the model or else from the batch's attention mask."""
    named = inputs if isinstance(inputs, dict) else {}
    given: Any = named.get(f"decoder_{MASK}" if DECODER_TOKENS in named else MASK)
    is_usable = given is not None and np.isin(given, [0, 1]).all()  # An additive mask is not.
    masks = spec.padding_masks(inputs) if spec.padding_masks else [None] * len(outputs)
    return [
        np.not_equal(given, 0) if mask is None and is_usable and y.ndim > 2 else mask
        for y, mask in zip(outputs, masks, strict=True)
    ]


def input_tokens(batch: Batch) -> Array:
    return np.asarray(batch.inputs[TOKENS] if isinstance(batch.inputs, dict) else batch.inputs)


def main_labels(labels: Any) -> Array:
    return np.asarray(tf.nest.flatten(labels)[0])


def is_numeric(array: Array) -> bool:
    return array.dtype.kind not in "OSU"


def is_broken(output: Array) -> NDArray[np.bool_]:
    """Mark NaN and infinity. Minus infinity is valid, as the logit of an impossible class."""
    return ~(output < np.inf)
