"""The smallest full-integer file of a Fashion-MNIST network that loses at most 1% of its accuracy.

    python -m benchmarks.export_microcontroller

The network is that of shrink_training.py. It is trained once, and kept in `--out` with the files,
which benchmarks/stock_litert.py measures in a process of its own.
"""

import argparse
import subprocess
import sys
from pathlib import Path

import numpy as np

import pruner
from benchmarks import command, fashion_mnist, shrink_training, stock_litert


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=fashion_mnist.DEBIAN_FOLDER)
    parser.add_argument("--epochs", type=int, default=3, help="For training the dense network.")
    parser.add_argument("--samples", type=int, default=4096, help="For calibration.")
    parser.add_argument("--recover", type=int, default=0, help="Epochs of recovery, if any.")
    parser.add_argument("--out", type=Path, default=Path("out/export-microcontroller"))
    options = parser.parse_args(namespace=argparse.Namespace(seed=0, rate=0.003))
    out = options.out.resolve()
    out.mkdir(parents=True, exist_ok=True)

    images, labels = shrink_training.load(options.data, "train")
    test_images, test_labels = shrink_training.load(options.data, "t10k")
    np.savez(out / "samples.npz", inputs=images[: options.samples])
    np.savez(out / "test.npz", inputs=test_images, labels=test_labels)
    model = out / f"dense-{options.epochs}-epochs.keras"
    if not model.exists():
        network = shrink_training.network(options.seed)
        shrink_training.train(network, images, labels, options).save(model)

    dense, small = out / "dense.tflite", out / "small.tflite"
    pruner.export_litert(model, dense, full_integer=True, samples=out / "samples.npz", force=True)
    recipe = {
        "input": model,
        "quantize": "full-integer",
        "shrink": "auto",
        "goal": {"max_drop": "1%"},
        "calibration": {"data": out / "samples.npz", "samples": options.samples},
        "evaluation": {"data": out / "test.npz", "samples": len(test_labels)},
        **({"recover": {"epochs": options.recover}} if options.recover else {}),
    }
    finished = command.prune(recipe, small)
    found = finished.report["comparison"]
    print(
        f"Reported after {finished.seconds:.0f} s: accuracy {found['dense']:.2%} in float32 and "
        f"{found['pruned']:.2%} in {small.name}, on {found['samples']:,} images\n",
        flush=True,
    )
    script = [sys.executable, "-m", stock_litert.__name__]
    subprocess.run([*script, out / "test.npz", dense, small], check=True)


if __name__ == "__main__":
    main()
