"""Times Keras layers or models in a `tf.function`, without XLA and with it."""

from functools import partial

import tensorflow as tf

from benchmarks.timing import median_seconds


def seconds_by_mode(models, x, calls_in_a_row=1, rounds=7):
    """For each of `{name: model}`, return the seconds of a call as `(without XLA, with XLA)`."""
    tf.get_logger().setLevel("ERROR")  # It takes each model's several traces for a mistake.
    x = tf.constant(x)

    def repeat(function):
        for _ in range(calls_in_a_row):
            function(x)

    contenders = {
        (name, xla): partial(repeat, tf.function(model, jit_compile=xla).get_concrete_function(x))
        for name, model in models.items()
        for xla in (False, True)
    }
    times = median_seconds(contenders, rounds)
    return {
        name: tuple(times[name, xla] / calls_in_a_row for xla in (False, True)) for name in models
    }
