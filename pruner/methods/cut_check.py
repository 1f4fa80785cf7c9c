"""Checks that a cut model computes what the full-size one does with the same units silenced.

A unit is silenced by zeroing the weights that read it, and a dropped layer by skipping it. If the
two models differ, some layer was misunderstood, and the cut model must not be used.
"""

from typing import Any

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from pruner.data.runnable import Inputs
from pruner.errors import PrunerError
from pruner.masks.arrays import as_tensor, on_host
from pruner.masks.units import zero_indices
from pruner.methods.outcome import Outcome
from pruner.models.protocol import Model, Shrinkable, as_shrinkable
from pruner.weights.groups import removed_indices

_TOLERANCE = 1e-3


def check_cut(outcome: Outcome, dense: Model, cut: Model, inputs: Inputs = None) -> None:
    """Raise an error unless `cut` gives the right outputs for `inputs`, or for a random batch.

    `cut` is the smaller model that results from applying `outcome` to the model `dense`.
    """
    model, values = as_shrinkable(dense), outcome.values()
    inputs = _random_inputs(model) if inputs is None else inputs
    silenced = {
        name: zero_indices(as_tensor(values.get(name, outcome.context.read(name))), indices)
        for name, indices in removed_indices(outcome.edits.kept_units, ["reads"]).items()
    }

    def outputs_with(readers: dict[str, tf.Tensor]) -> list[NDArray[Any]]:
        changed = {**values, **{name: on_host(kernel) for name, kernel in readers.items()}}
        full_size, dropped = model.with_values(changed), outcome.edits.dropped_names
        return (full_size.skipping(dropped) if dropped else full_size).run(inputs)

    expected = outputs_with(silenced)
    error = _largest_relative_error(cut.run(inputs), expected)
    if error <= _TOLERANCE:
        return
    # In half precision, summing in another order changes the outputs more than the tolerance. The
    # effect of a tiny change to the weights shows how much error such rounding can explain.
    perturbed = outputs_with({name: _perturbed(kernel) for name, kernel in silenced.items()})
    is_random = _largest_relative_error(outputs_with(silenced), expected) > _TOLERANCE
    if is_random or not error <= 3 * _largest_relative_error(perturbed, expected):
        raise PrunerError(
            f"the cut model's outputs differ by {error:.1%} from those of the full-size one with "
            "the same units silenced, so it was not kept. If the model is random even in "
            "inference, turn that off. Otherwise skip, in a rule, the layers that pruner "
            "misreads; --dry-run lists the groups"
        )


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


def _perturbed(kernel: tf.Tensor) -> tf.Tensor:
    size = max(_TOLERANCE, 2**-7 if kernel.dtype == tf.bfloat16 else 0)
    signs = np.random.default_rng(0).choice([-1.0, 1.0], kernel.shape)
    return tf.cast(tf.cast(kernel, tf.float64) * (1 + size * signs), kernel.dtype)


def _largest_relative_error(found: list[NDArray[Any]], expected: list[NDArray[Any]]) -> float:
    if [y.shape for y in found] != [y.shape for y in expected]:
        return np.inf
    pairs = [
        (a.astype(np.float64), b.astype(np.float64))
        for a, b in zip(found, expected, strict=True)
        if tf.as_dtype(b.dtype).is_floating  # NumPy does not count bfloat16 as a float.
    ]
    errors = [np.linalg.norm(a - b) / (np.linalg.norm(b) or 1) for a, b in pairs]
    return float(np.max(errors, initial=0))
