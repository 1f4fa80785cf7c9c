"""Lets two models that name their inputs differently run on the same batches."""

from dataclasses import dataclass

import tensorflow as tf

from pruner.data.runnable import Inputs, InputSpec, Runnable, Task
from pruner.errors import PrunerError
from pruner.evaluation.predictions import Array


def taking_inputs_of(first: Runnable, second: Runnable) -> Runnable:
    """Return `second`, or a wrapper of it, that runs on batches that were made for `first`.

    Keras numbers unnamed inputs, so two exports of one architecture seldom have the same names.
    """
    given, wanted = first.input_spec.names, second.input_spec.names
    if given is None or wanted is None or not (isinstance(given, dict) or isinstance(wanted, dict)):
        return second
    given_names, wanted_names = tf.nest.flatten(given), tf.nest.flatten(wanted)
    if isinstance(given, dict) and isinstance(wanted, dict) and wanted.keys() <= given.keys():
        return second
    if set(wanted_names) <= set(given_names):
        return _Renamed(second, given, wanted_names)
    if len(given_names) == len(wanted_names) == 1:
        return _Renamed(second, given, given_names)
    raise PrunerError(
        f"the models cannot be compared: the first takes the inputs {given_names}, and the second "
        f"{wanted_names}; give their inputs the same names"
    )


@dataclass(frozen=True)
class _Renamed:
    model: Runnable
    given: Inputs
    """The names of a batch's arrays, in its structure."""
    sources: list[str]
    """For each input of `model`, in flat order, which of those names it reads."""

    @property
    def input_spec(self) -> InputSpec:
        return self.model.input_spec

    @property
    def task(self) -> Task:
        return self.model.task

    @property
    def threads(self) -> int | None:
        return self.model.threads

    def run(self, inputs: Inputs) -> list[Array]:
        if isinstance(self.given, dict):
            inputs = {key: inputs[key] for key in self.given}
        arrays = dict(zip(tf.nest.flatten(self.given), tf.nest.flatten(inputs), strict=True))
        flat = [arrays[name] for name in self.sources]
        return self.model.run(tf.nest.pack_sequence_as(self.input_spec.names, flat))
