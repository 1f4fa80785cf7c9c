"""Times as fast as dense for whole Keras models after `to_block_sparse(model, samples)`.

The weights are random, and the blocks are 32×32. The transformers have two layers.
"""

import argparse
import warnings

import keras
import numpy as np

import pruner
from benchmarks import block_sparse_architectures as architectures
from benchmarks.block_sparse_timing import seconds_by_mode
from benchmarks.timing import print_table

TOKENS = 128
CASES = {  # By model: (sparsity, balanced, batch sizes)
    "encoder": [(0.9, True, (1, 8)), (0.8, True, (1, 8)), (0.9, False, (1, 8))],
    "decoder": [(0.9, True, (1,))],
    "vit": [(0.9, True, (1,))],
    "mobilenet": [(0.9, True, (1,))],
}
LEFT_DENSE = {  # These have too few inputs for such blocks.
    "vit": ["patches"],
    "mobilenet": ["conv1", *(f"conv_pw_{number}" for number in range(1, 6))],
}


def make_model(name, sparsity, balanced):
    keras.utils.set_random_seed(0)
    model = getattr(architectures, name)()
    rules = [{"match": f"{layer}/*", "skip": True} for layer in LEFT_DENSE.get(name, [])]
    recipe = pruner.Recipe(sparsity=sparsity, block=(32, 32), balanced=balanced, rules=rules)
    pruner.prune_model(model, recipe)
    if name == "mobilenet":  # With the initial statistics, its activations would die away to zero.
        for layer in model.layers:
            if isinstance(layer, keras.layers.BatchNormalization):
                layer.momentum = 0.0
        model(make_batch(model, 4), training=True)
    return model


def make_batch(model, size):
    shape = (size, *(length or TOKENS for length in model.input.shape[1:]))
    if model.input.dtype == "int32":
        return np.random.default_rng(0).integers(1, 1000, shape, np.int32)
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def rows(name):
    for sparsity, balanced, batch_sizes in CASES[name]:
        model = make_model(name, sparsity, balanced)
        for size in batch_sizes:
            x = make_batch(model, size)
            fast = pruner.to_block_sparse(model, x)
            report, expected = fast.block_sparse_report, model(x).numpy()
            times = seconds_by_mode({"dense": model, "sparse": fast}, x, 5 if size == 1 else 1)
            dense, sparse = times["dense"], times["sparse"]
            yield [
                name,
                f"{sparsity:.0%}" + ("" if balanced else ", unbalanced"),
                size,
                f"{len(report.converted)} of {len(report.converted) + len(report.passed_over)}",
                f"{np.abs(fast(x) - expected).max() / np.abs(expected).max():.0e}",
                f"{min(dense) * 1000:.1f} ms",
                f"{min(dense) / min(sparse):.1f}",
                *(f"{old / new:.1f}" for old, new in zip(dense, sparse, strict=True)),
            ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=list(CASES), default=list(CASES))
    warnings.simplefilter("ignore", pruner.PruningWarning)  # The table counts what is passed over.
    header = ["Model", "Sparsity", "Batch", "Layers converted", "Relative error", "Dense"]
    print_table(
        [*header, "Each at its best", "Both without XLA", "Both with XLA"],
        (row for name in parser.parse_args().models for row in rows(name)),
    )


if __name__ == "__main__":
    main()
