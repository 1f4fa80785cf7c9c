"""Size and latency of `export_litert` on a 1024-4096-1024 network, against the dense export."""

import argparse
import tempfile
import warnings
from pathlib import Path

import keras
import numpy as np
from rich.filesize import decimal

import pruner
from benchmarks.timing import print_table

CASES = [  # option, block, sparsity, balanced
    (None, (4, 1), 0.9, False),
    (None, (4, 1), 0.8, False),
    (None, (1, 4), 0.9, False),
    ("sparse_int8", (16, 1), 0.9, True),
    ("sparse_int8", (16, 1), 0.9, False),
    ("sparse_int8", (16, 1), 0.95, True),
    ("int8", (16, 1), 0.9, False),
    ("full_integer", (16, 1), 0.9, False),
]


def row(width, option, block, sparsity, balanced):
    keras.utils.set_random_seed(0)
    layers = [keras.layers.Dense(4 * width, "relu"), keras.layers.Dense(width)]
    model = keras.Sequential([keras.Input((width,)), *layers])
    pruner.prune_model(model, pruner.Recipe(sparsity=sparsity, block=block, balanced=balanced))
    samples = np.random.default_rng(0).random((64, width), np.float32)
    options = {option: True} if option else {}
    with tempfile.TemporaryDirectory() as folder:
        report = pruner.export_litert(
            model, Path(folder, "model.tflite"), samples=samples, **options
        )
    return [
        f"`--{option.replace('_', '-')}`" if option else "float32",
        "×".join(map(str, block)) + (", balanced" if balanced else ""),
        f"{sparsity:.0%}",
        f"{decimal(report.dense.size)} → {decimal(report.sparse.size)}",
        f"{report.times_smaller:.1f}",
        f"{report.dense.seconds * 1000:.2f} → {report.sparse.seconds * 1000:.2f}",
        f"{report.times_faster:.1f}",
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--width", type=int, default=1024)
    width = parser.parse_args().width
    warnings.simplefilter("ignore", pruner.PruningWarning)
    print_table(
        ["Export", "Block", "Sparsity", "Size", "Times smaller", "ms at batch 1", "Times as fast"],
        [row(width, *case) for case in CASES],
    )


if __name__ == "__main__":
    main()
