"""Times as fast as Dense for one `BlockSparseDense`, by width, mask and number of tokens.

Each side runs at its best, with or without XLA.
"""

import argparse

import keras
import numpy as np

import pruner
from benchmarks.block_sparse_timing import seconds_by_mode
from benchmarks.timing import print_table

CALLS_BY_TOKENS = {1: 20, 16: 4, 128: 2, 1024: 1}
USUAL = [(32, 0.9, True), (32, 0.9, False), (32, 0.8, True)]
MASKS = {  # By width: (block, sparsity, balanced)
    4096: [*USUAL, (32, 0.5, True), (16, 0.9, True), (4, 0.9, True)],
    127 * 32: [(32, 0.9, True)],  # A prime count of columns
    1024: [*USUAL, (32, 0.5, True), (16, 0.8, False)],
    768: USUAL,
    512: USUAL,
    256: USUAL,
}


def make_layer(width, mask=None):
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input((width,)), keras.layers.Dense(width)])
    if mask is None:
        return model.layers[0]
    block, sparsity, balanced = mask
    recipe = pruner.Recipe(sparsity=sparsity, block=(block, block), balanced=balanced)
    pruner.prune_model(model, recipe)
    return pruner.BlockSparseDense.from_dense(model.layers[0], (block, block))


def rows(width, token_counts):
    layers = {mask: make_layer(width, mask) for mask in (None, *MASKS[width])}
    columns = []
    for tokens in token_counts:
        x = np.random.default_rng(0).standard_normal((tokens, width), np.float32)
        times = seconds_by_mode(layers, x, CALLS_BY_TOKENS[tokens], rounds=5)
        columns.append({mask: min(times[None]) / min(times[mask]) for mask in layers})
    for mask in MASKS[width]:
        block, sparsity, balanced = mask
        blocks = f"{block}×{block}" + ("" if balanced else ", unbalanced")
        gains = (f"{column[mask]:.1f}" for column in columns)
        yield [f"{width}×{width}", blocks, f"{sparsity:.0%}", *gains]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for flag, choices in (("--widths", list(MASKS)), ("--tokens", list(CALLS_BY_TOKENS))):
        parser.add_argument(flag, type=int, nargs="+", choices=choices, default=choices)
    options = parser.parse_args()
    print_table(
        ["Layer", "Block", "Sparsity", *(f"Batch {count}" for count in options.tokens)],
        (row for width in options.widths for row in rows(width, options.tokens)),
    )


if __name__ == "__main__":
    main()
