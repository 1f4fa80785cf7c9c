"""Size and latency of `export_litert` on a 1024-4096-1024 network, against the dense export."""

import argparse
import tempfile
import warnings
from pathlib import Path

import keras
from rich.filesize import decimal

import pruner
from benchmarks.timing import print_table

CASES = [  # int8, block, sparsity, balanced
    (False, (4, 1), 0.9, False),
    (False, (4, 1), 0.8, False),
    (False, (1, 4), 0.9, False),
    (True, (16, 1), 0.9, True),
    (True, (16, 1), 0.9, False),
    (True, (16, 1), 0.95, True),
]


def row(width, int8, block, sparsity, balanced):
    keras.utils.set_random_seed(0)
    layers = [keras.layers.Dense(4 * width, "relu"), keras.layers.Dense(width)]
    model = keras.Sequential([keras.Input((width,)), *layers])
    pruner.prune_model(model, pruner.Recipe(sparsity=sparsity, block=block, balanced=balanced))
    with tempfile.TemporaryDirectory() as folder:
        report = pruner.export_litert(model, Path(folder, "model.tflite"), int8=int8)
    return [
        "int8" if int8 else "float32",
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
        ["Weights", "Block", "Sparsity", "Size", "Times smaller", "ms at batch 1", "Times as fast"],
        [row(width, *case) for case in CASES],
    )


if __name__ == "__main__":
    main()
