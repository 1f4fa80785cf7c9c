"""Holds a cut model to the full-size one with the same units silenced."""

from typing import Any

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from pruner.data.runnable import Inputs
from pruner.errors import PrunerError
from pruner.masks.arrays import as_tensor, on_host
from pruner.masks.units import zero_indices
from pruner.methods.outcome import Outcome
from pruner.models.protocol import Model, Shrinkable
from pruner.weights.groups import removed_indices

_TOLERANCE = 1e-3


def checked_cut(outcome: Outcome, model: Model, inputs: Inputs = None) -> Shrinkable:
    """The narrower model, or an error if it computes other outputs for `inputs` than it should."""
    assert isinstance(model, Shrinkable)
    values, silenced = outcome.values(), {}
    small = model.with_values(values).cut(outcome.kept_units)
    inputs = _random_inputs(model) if inputs is None else inputs
    for name, indices in removed_indices(outcome.kept_units, ["reads"]).items():
        silenced[name] = zero_indices(as_tensor(values.get(name, outcome.read(name))), indices)

    def outputs_with(readers: dict[str, tf.Tensor]) -> list[NDArray[Any]]:
        changed = {**values, **{name: on_host(kernel) for name, kernel in readers.items()}}
        return model.with_values(changed).run(inputs)

    expected = outputs_with(silenced)
    error = _largest_error(small.run(inputs), expected)
    if error <= _TOLERANCE:
        return small
    # In half precision, a different order of sums shows more. So does any nudge to the weights.
    nudged = outputs_with({name: _nudged(kernel) for name, kernel in silenced.items()})
    is_random = _largest_error(outputs_with(silenced), expected) > _TOLERANCE
    if is_random or not error <= 3 * _largest_error(nudged, expected):
        raise PrunerError(
            f"the cut model's outputs differ by {error:.1%} from those of the full-size one with "
            "the same units silenced, so it was not kept. If the model is random even in "
            "inference, turn that off. Otherwise skip, in a rule, the layers that pruner "
            "misreads; --dry-run lists the groups"
        )
    return small


def _random_inputs(model: Shrinkable) -> Inputs:
    inputs = model.random_inputs()
    try:
        model.run(inputs)
    except PrunerError as error:
        raise PrunerError(
            "the model does not run on the small random batch that a cut is checked on; "
            "give calibration or evaluation data"
        ) from error
    return inputs


def _nudged(kernel: tf.Tensor) -> tf.Tensor:
    size = max(_TOLERANCE, 2**-7 if kernel.dtype == tf.bfloat16 else 0)
    signs = np.random.default_rng(0).choice([-1.0, 1.0], kernel.shape)
    return tf.cast(tf.cast(kernel, tf.float64) * (1 + size * signs), kernel.dtype)


def _largest_error(found: list[NDArray[Any]], expected: list[NDArray[Any]]) -> float:
    if [y.shape for y in found] != [y.shape for y in expected]:
        return np.inf
    errors = [
        np.linalg.norm(np.subtract(a, b, dtype=np.float64)) / (np.linalg.norm(b) or 1)
        for a, b in zip(found, expected, strict=True)
        if b.dtype.kind == "f"
    ]
    return float(np.max(errors, initial=0))
