"""Trains a Dense network with and without pruning, and compares the LiteRT files of the two.

Run it with `make fashion-mnist`. The data is Fashion-MNIST, by Zalando Research.
"""

import argparse
from pathlib import Path

import keras
import numpy as np
from ai_edge_litert.interpreter import Interpreter
from rich.filesize import decimal

import pruner
from benchmarks import fashion_mnist
from benchmarks.timing import print_table
from pruner.inference.litert.interpreter import measure

RECIPE = pruner.Recipe(sparsity=0.95, block=(4, 1), rules=[{"match": "head/*", "skip": True}])
BATCH = 256


def train(images, labels, epochs, seed, callbacks=()):
    keras.utils.set_random_seed(seed)
    model = keras.Sequential(
        [
            keras.Input((784,), name="image"),
            keras.layers.Dense(1024, "relu", name="hidden_1"),
            keras.layers.Dense(512, "relu", name="hidden_2"),
            keras.layers.Dense(10, "softmax", name="head"),
        ]
    )
    rate = keras.optimizers.schedules.CosineDecay(2e-3, epochs * -(-len(images) // BATCH))
    model.compile(keras.optimizers.Adam(rate), "sparse_categorical_crossentropy")
    model.fit(images, labels, BATCH, epochs, verbose=2, callbacks=list(callbacks))
    return model


def accuracy(file, images, labels):
    predict = Interpreter(file).get_signature_runner()
    return np.mean(predict(image=images)["output_0"].argmax(axis=1) == labels)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=fashion_mnist.DEBIAN_FOLDER, help="IDX files")
    parser.add_argument("--out", type=Path, default=Path("out/fashion-mnist"))
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    if not options.data.is_dir():
        parser.error(
            f"{options.data} is missing: run `apt install dataset-fashion-mnist`, or give the "
            "folder of the four .gz files as --data (to make, as DATA=FOLDER)"
        )
    training = (*fashion_mnist.load(options.data, "train"), options.epochs, options.seed)
    test_images, test_labels = fashion_mnist.load(options.data, "t10k")
    files = {name: options.out / f"{name}.tflite" for name in ("dense", "pruned")}
    options.out.mkdir(parents=True, exist_ok=True)

    print("Training the dense network")
    train(*training).export(str(files["dense"]), format="litert", verbose=False)
    print("Training the same network while pruning it")
    pruned = train(*training, callbacks=[pruner.PruningCallback(RECIPE)])
    pruner.export_litert(pruned, files["pruned"], samples=test_images, force=True)

    dense, sparse = measure([f.read_bytes() for f in files.values()], {"image": test_images[:1]})
    scores = [accuracy(file, test_images, test_labels) for file in files.values()]
    print()
    print_table(
        ["File", "Size", "Latency at batch 1", "Test accuracy"],
        [
            [file.name, decimal(run.size), f"{run.seconds * 1000:.3f} ms", f"{score:.2%}"]
            for file, run, score in zip(files.values(), (dense, sparse), scores, strict=True)
        ],
    )
    print(
        f"{dense.size / sparse.size:.1f} times smaller, {dense.seconds / sparse.seconds:.1f} times "
        f"as fast, {100 * (scores[1] - scores[0]):+.2f} points of accuracy"
    )


if __name__ == "__main__":
    main()
