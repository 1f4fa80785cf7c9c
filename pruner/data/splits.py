"""Reads a run's data, and divides it into train, validation and test samples."""

import os
from contextlib import ExitStack, closing
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pruner.data.loading import load_samples
from pruner.data.overlap import find_shared, number_by_content
from pruner.data.runnable import Runnable
from pruner.data.samples import Samples, hold_out, subset
from pruner.errors import RecipeError
from pruner.recipes.data import DataFile

_ENOUGH_LEFT_TO_FIT = 0.5
_SAME_SAMPLES = (
    "the evaluation data is the calibration data, so no sample is held out and {}; give other "
    "samples, or leave `evaluation` out, and a part of the calibration data is held out instead"
)
_NONE_HELD_OUT = "every held-out sample is a copy of a fitted one, so {}; give more varied samples"
_TOO_FEW = "Quality was not measured: one distinct sample or group leaves none to hold out"
_LEFT_OUT_OF_FIT = "{:,} of {:,} calibration samples were not fitted, as the comparison uses them"
_LEFT_OUT_OF_COMPARISON = "{:,} of {:,} samples were left out of the comparison, as they are fitted"


class Splits(NamedTuple):
    train: Samples | None
    """Weights are fitted to these. None without calibration data."""
    validation: Samples | None
    """A search and recovery choose by these. None unless the run has one of them."""
    test: Samples
    """The comparison is made on these. It is empty if no sample could be held out."""
    remarks: tuple[str, ...] = ()
    """Sentences for the report, about samples that were left out."""
    warnings: tuple[str, ...] = ()


def load_splits(
    calibration: Any,
    evaluation: Any,
    model: Runnable,
    stack: ExitStack,
    *,
    needs_validation: bool,
    needs_test: bool,
) -> Splits:
    """Read the data, of which at least one must be given. `stack` closes the samples.

    Without `evaluation`, the test samples are held out of `calibration`. The validation samples
    always are. No test sample is also a train or validation sample: one that is in both sets is
    left out of the fit or, if that would leave too little to fit, out of the comparison.
    """

    def opened(samples: Samples) -> Samples:
        return stack.enter_context(closing(samples))

    def split(samples: Samples) -> tuple[Samples, Samples]:
        with closing(samples):
            rest, held = hold_out(samples, number_by_content(samples.inputs))
        return opened(rest), opened(held)

    if calibration is None:
        return Splits(None, None, opened(load_samples(evaluation, model, purpose="evaluation")))
    train = opened(load_samples(calibration, model, purpose="calibration"))
    if evaluation is None:
        train, test = split(train)
    else:
        test = opened(load_samples(evaluation, model, purpose="evaluation"))

    remarks, warnings = [], []
    if not test.count:
        remarks.append(_TOO_FEW)
    elif evaluation is not None or train.groups:
        is_running_text = model.task == "language" and _is_txt(calibration) and _is_txt(evaluation)
        in_train, in_test = find_shared(train, test, is_running_text=is_running_text)
        train_left, test_left = _share_left(train, in_train), _share_left(test, in_test)
        if not (train_left or test_left):
            problem = _NONE_HELD_OUT if evaluation is None else _SAME_SAMPLES
            if needs_test:
                raise RecipeError(problem.format("the goal cannot be checked"))
            warnings.append(problem.format("quality was not measured"))
            test = opened(subset(test, np.zeros(test.count, bool)))
        elif in_train.any() and train_left >= min(test_left, _ENOUGH_LEFT_TO_FIT):
            remarks.append(_LEFT_OUT_OF_FIT.format(in_train.sum(), train.count))
            train = opened(subset(train, ~in_train))
        elif in_test.any():
            remarks.append(_LEFT_OUT_OF_COMPARISON.format(in_test.sum(), test.count))
            test = opened(subset(test, ~in_test))

    validation = None
    if needs_validation:
        train, validation = split(train)
    if (validation and not validation.count) or (needs_test and not test.count):
        raise RecipeError("the calibration data has too few samples to hold any out; give more")
    return Splits(train, validation, test, tuple(remarks), tuple(warnings))


def _share_left(samples: Samples, is_shared: NDArray[np.bool_]) -> float:
    """Return the share of the samples that stays without the shared ones, in whole batches."""
    return int((~is_shared).sum()) // samples.unit * samples.unit / samples.count


def _is_txt(data: Any) -> bool:
    location = data.data if isinstance(data, DataFile) else data
    return isinstance(location, str | os.PathLike) and os.fspath(location).lower().endswith(".txt")
