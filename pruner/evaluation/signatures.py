"""Lets two models be compared although their inputs and outputs differ in name or in order."""

from collections.abc import Callable
from operator import itemgetter

import tensorflow as tf

from pruner.data.runnable import HasOutputTasks, HasState, Inputs, Runnable, RunnableFunction
from pruner.errors import PrunerError
from pruner.evaluation.predictions import Array


def run_like(first: Runnable, second: Runnable) -> Callable[[Inputs], list[Array]]:
    """Return a function that runs `second` on the batches of `first`, with outputs in its order.

    It serves one pass over the samples, because it carries any state from batch to batch.
    """
    run = second.carrying_state() if isinstance(second, HasState) else second.run
    run = taking_inputs_of(first, RunnableFunction(second.input_spec, second.task, None, run)).run
    wanted, given = (
        list(each.output_tasks) if isinstance(each, HasOutputTasks) else []
        for each in (first, second)
    )
    if wanted == given or sorted(wanted) != sorted(given):
        return run
    return lambda inputs: list(itemgetter(*map(given.index, wanted))(run(inputs)))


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
    has_names = set(wanted_names) <= set(given_names)
    if not (has_names or len(given_names) == len(wanted_names) == 1):
        raise PrunerError(
            f"the models cannot be compared: the first takes the inputs {given_names}, and the "
            f"second {wanted_names}; give their inputs the same names"
        )

    def run(inputs: Inputs) -> list[Array]:
        if isinstance(given, dict):
            inputs = {key: inputs[key] for key in given}
        arrays = dict(zip(given_names, tf.nest.flatten(inputs), strict=True))
        flat = [arrays[name] for name in (wanted_names if has_names else given_names)]
        return second.run(tf.nest.pack_sequence_as(wanted, flat))

    return RunnableFunction(second.input_spec, second.task, second.threads, run)
