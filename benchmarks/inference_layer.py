"""Speed-up of `BlockSparseDense` over Dense. Each is timed as the better of a graph and XLA."""

import argparse
from functools import partial

import keras
import tensorflow as tf

import pruner
from benchmarks.timing import median_seconds, print_table

# Batch size, calls in a row, rounds. Between lone calls, the other layers empty the cache.
COLUMNS = {
    "Batch 1": (1, 20, 9),
    "Batch 1, cold cache": (1, 1, 25),
    "Batch 64": (64, 1, 7),
    "Batch 512": (512, 1, 5),
}
MASKS = {  # By how much --size is divided: (block, sparsity, balanced)
    1: [
        (32, 0.9, True),
        (32, 0.9, False),
        (16, 0.9, True),
        (4, 0.9, True),
        (32, 0.8, True),
        (32, 0.5, True),
    ],
    4: [(32, 0.9, True), (32, 0.9, False), (16, 0.8, False)],
    16: [(32, 0.9, False)],
}


def make_layer(size, mask):
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input((size,)), keras.layers.Dense(size)])
    if mask is None:
        return model.layers[0]
    block, sparsity, balanced = mask
    recipe = pruner.Recipe(sparsity=sparsity, block=(block, block), balanced=balanced)
    pruner.prune_model(model, recipe)
    return pruner.BlockSparseDense.from_dense(model.layers[0])


def compile_all(size, masks):
    """Return `{batch: {(mask, XLA): call}}`, in which the dense layer's mask is None."""
    layers = {mask: make_layer(size, mask) for mask in (None, *masks)}
    calls = {batch: {} for batch, _, _ in COLUMNS.values()}
    for batch, own in calls.items():
        x = tf.random.normal((batch, size))
        for mask, layer in layers.items():
            for xla in (False, True):
                function = tf.function(layer, jit_compile=xla).get_concrete_function(x)
                function(x)
                # A concrete function does not keep its layer's variables alive.
                own[mask, xla] = partial(lambda function, x, _: function(x), function, x, layer)
    return calls


def repeat(call, times):
    for _ in range(times):
        call()


def rows(size, masks, calls):
    cells = {mask: [] for mask in masks}
    for batch, in_a_row, rounds in COLUMNS.values():
        contenders = {key: partial(repeat, call, in_a_row) for key, call in calls[batch].items()}
        times = median_seconds(contenders, rounds, warm_up=0)
        for mask in masks:
            dense, sparse = (min(times[own, False], times[own, True]) for own in (None, mask))
            cells[mask].append(f"{dense / sparse:.1f} ({sparse / in_a_row * 1000:.1f} ms)")
    for (block, sparsity, balanced), own in cells.items():
        blocks = f"{block}×{block}" + ("" if balanced else ", unbalanced")
        yield [f"{size}×{size}", blocks, f"{sparsity:.0%}", *own]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=4096)
    largest = parser.parse_args().size
    tf.get_logger().setLevel("ERROR")  # It takes each layer's many traces for a mistake.
    cases = [(largest // divisor, masks) for divisor, masks in MASKS.items()]
    compiled = [(*case, compile_all(*case)) for case in cases]
    print_table(
        ["Layer", "Block", "Sparsity", *COLUMNS], (row for case in compiled for row in rows(*case))
    )


if __name__ == "__main__":
    main()
