"""How the time of calibration grows with a model's depth, and its memory with the data."""

import resource
from functools import partial

import keras
import tensorflow as tf

from benchmarks.timing import median_seconds, print_table, seconds
from pruner import Recipe, prune_model

WIDTH, TOKENS = 256, 256
RECIPE = Recipe(sparsity=0.5, block=(4, 4))


def network(depth):
    inputs = x = keras.Input([TOKENS, WIDTH])
    for _ in range(depth):
        hidden = keras.layers.Dense(WIDTH, "relu")(keras.layers.LayerNormalization()(x))
        x = x + keras.layers.Dense(WIDTH)(hidden)
    return keras.Model(inputs, x)


def batches(count):
    return tf.data.Dataset.range(count).map(lambda _: tf.random.normal([32, TOKENS, WIDTH]))


def memory_row(count):
    """The peak is the process's, so call this first, with rising counts."""
    prune_model(network(1), RECIPE, batches(count))
    data = count * 32 * TOKENS * WIDTH * 4 >> 20
    return data, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10


def time_row(depth):
    model, batch = network(depth), next(iter(batches(1)))
    one_pass = median_seconds({"pass": partial(tf.function(model), batch)}, rounds=3)["pass"]
    taken = seconds(partial(prune_model, model, RECIPE, batch))
    return 2 * depth, f"{taken:.1f}", f"{taken / one_pass:.0f}"


if __name__ == "__main__":
    print_table(["Data, MiB", "Peak memory, MiB"], map(memory_row, (3, 30)))
    print_table(["Layers", "Seconds", "Forward passes"], map(time_row, (2, 4, 8, 16)))
