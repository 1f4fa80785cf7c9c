"""Reads a run's data, and divides it into train, validation and test samples."""

from contextlib import ExitStack, closing
from typing import Any, NamedTuple

from pruner.data.loading import load_samples
from pruner.data.runnable import Runnable
from pruner.data.samples import Samples, hold_out
from pruner.errors import RecipeError


class Splits(NamedTuple):
    train: Samples | None
    """Weights are fitted to these. None without calibration data."""
    validation: Samples | None
    """A search and recovery choose by these. None unless the run has one of them."""
    test: Samples
    """The comparison is made on these. It is empty if there were too few to hold any out."""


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
    always are.
    """

    def split(samples: Samples) -> tuple[Samples, Samples]:
        with closing(samples):
            rest, held = hold_out(samples)
        return stack.enter_context(closing(rest)), stack.enter_context(closing(held))

    train = validation = None
    if calibration is not None:
        train = load_samples(calibration, model, purpose="calibration")
        stack.callback(train.close)
    if train and evaluation is None:
        train, test = split(train)
    else:
        test = load_samples(evaluation, model, purpose="evaluation")
        stack.callback(test.close)
    if train and needs_validation:
        train, validation = split(train)
    if (validation and not validation.count) or (needs_test and not test.count):
        raise RecipeError("the calibration data has too few samples to hold any out; give more")
    return Splits(train, validation, test)
