"""How the time of calibration grows with a model's depth, and its memory with the data."""

import resource
import statistics
import warnings
from functools import partial

import keras
import tensorflow as tf

from benchmarks.timing import print_table, seconds
from pruner import PruningWarning, Recipe, prune_model

WIDTH, TOKENS = 256, 256
DEPTHS, ROUNDS = (4, 40), 3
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


def time_rows():
    """Ten times the depth should take at most 12 times as long."""
    batch = next(iter(batches(1)))
    # Each round prunes a dense model, and building it is not timed.
    taken = {depth: [] for depth in DEPTHS}
    for _ in range(ROUNDS):
        for depth, times in taken.items():
            times.append(seconds(partial(prune_model, network(depth), RECIPE, batch)))
    shallow = statistics.median(taken[DEPTHS[0]])
    for depth, times in taken.items():
        median = statistics.median(times)
        yield depth, 2 * depth, f"{median:.1f}", f"{median / shallow:.1f}"


if __name__ == "__main__":
    warnings.simplefilter("ignore", PruningWarning)  # Random weights lose much, and no matter.
    print_table(["Data, MiB", "Peak memory, MiB"], map(memory_row, (3, 30)))
    print_table(["Depth", "Layers", "Seconds", "Times the first"], time_rows())
