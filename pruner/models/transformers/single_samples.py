"""Makes each sample's outputs in a padded batch equal the outputs that it has alone.

Most models ignore padding, but not all: FNet has no mask, ConvBERT convolves across it, XLNet
reads the last position, and GPT-2 counts positions from the left edge.
"""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pruner.data.request import MASK, TOKENS
from pruner.data.runnable import Inputs
from pruner.errors import PrunerError

Outputs = list[NDArray[Any]]

_TOLERANCE = 1e-4  # Relative; a batch of another shape sums in another order.


def run_as_if_alone(run: Callable[[Inputs], Outputs], inputs: Inputs) -> Outputs:
    """Run a batch. If its padding changes a sample's outputs, run each padded sample alone."""
    outputs = run(inputs)
    if padding_is_ignored(run, inputs, outputs):
        return outputs
    outputs, mask = [y.copy() for y in outputs], inputs[MASK] != 0
    for row in _padded_rows(inputs):
        for y, alone in zip(outputs, run(_alone(inputs, row)), strict=True):
            if (index := _index_of(alone, y, mask, row)) is not None:
                y[index] = alone[0]
    return outputs


def check_repeatable(run: Callable[[Inputs], Outputs], inputs: Inputs) -> None:
    """Refuse a model that is random even in evaluation mode, as SpeechT5 and ViTMAE are."""
    pairs = zip(run(inputs), run(inputs), strict=True)
    # Outputs that are not finite have another cause, which the comparison names.
    if any(np.isfinite(first).all() and not is_close(second, first) for first, second in pairs):
        raise PrunerError(
            "the model draws random numbers, so that two runs on the same samples differ, and "
            "pruning cannot be measured. `sparsity` without data does not run the model"
        )


def padding_is_ignored(run: Callable[[Inputs], Outputs], inputs: Inputs, outputs: Outputs) -> bool:
    """Whether the sample with the most padding has the same outputs alone as in `outputs`."""
    for row in _padded_rows(inputs)[:1]:
        for y, alone in zip(outputs, run(_alone(inputs, row)), strict=True):
            index = _index_of(alone, y, inputs[MASK] != 0, row)
            if index is not None and not is_close(y[index], alone[0]):
                return False
    return True


def _padded_rows(inputs: Inputs) -> list[int]:
    """Return the rows of a batch of tokens that have padding, the shortest first."""
    if not (isinstance(inputs, Mapping) and TOKENS in inputs and MASK in inputs):
        return []
    mask = inputs[MASK]
    if mask.ndim != 2 or any(np.shape(x)[:1] != mask.shape[:1] for x in inputs.values()):
        return []
    lengths = np.count_nonzero(mask, axis=1)
    return [int(row) for row in np.argsort(lengths) if 0 < lengths[row] < mask.shape[1]]


def _alone(inputs: Inputs, row: int) -> Inputs:
    """Return one sample as a batch of one, without its padding."""
    real = inputs[MASK][row] != 0
    return {
        name: x[row, real][None]
        if x.shape[:2] == inputs[MASK].shape and not name.startswith("decoder_")
        else x[row][None]
        for name, x in inputs.items()
    }


def _index_of(alone: NDArray[Any], batch: NDArray[Any], mask: NDArray[Any], row: int) -> Any:
    """Return where a sample's output lies in its batch's, or None if it is not per sample."""
    if batch.shape[:1] != mask.shape[:1]:
        return None
    if alone.shape[1:] == batch.shape[1:]:
        return row
    has_tokens = batch.shape[:2] == mask.shape and alone.shape[1:] == batch[row, mask[row]].shape
    return (row, mask[row]) if has_tokens else None


def is_close(found: NDArray[Any], expected: NDArray[Any]) -> bool:
    """Whether two outputs differ only by rounding."""
    if found.shape != expected.shape:
        return False
    # The small constant is for an output of one value, which may be near zero.
    in_total = np.linalg.norm(found - expected) <= _TOLERANCE * (np.linalg.norm(expected) + 0.1)
    # A few huge values, such as masked logits, must not hide a change in the others.
    return bool(in_total) and np.allclose(found, expected, rtol=1e-3, atol=1e-3)
