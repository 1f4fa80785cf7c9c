"""A convolutional Fashion-MNIST network, shrunk while it trains: its accuracy and LiteRT latency.

    python -m benchmarks.shrink_training           # held-out training images, to choose settings
    python -m benchmarks.shrink_training --test    # the test images too, once they are chosen

The amount is the least that reaches the speed-up, which depends on no image. The peers are the
dense network, and the narrow one trained from scratch, with the same batches for as many steps.
"""

import argparse
import functools
import tempfile
import warnings
from pathlib import Path

import keras
import numpy as np
from ai_edge_litert.interpreter import Interpreter

import pruner
from benchmarks import fashion_mnist
from benchmarks.timing import median_seconds, print_table

AMOUNTS = (0.5, 0.5625, 0.625, 0.6875, 0.75)
BATCH, HELD_OUT, CALLS = 128, 5000, 200


def network(seed):
    keras.utils.set_random_seed(seed)
    layers = [keras.Input([28, 28, 1])]
    for filters in (32, 64):
        layers += [keras.layers.Conv2D(filters, 3, activation="relu"), keras.layers.MaxPool2D()]
    layers += [keras.layers.Flatten(), keras.layers.Dense(128, "relu"), keras.layers.Dense(10)]
    return keras.Sequential(layers)


def load(folder, split):
    images, labels = fashion_mnist.load(folder, split)
    return images.reshape(-1, 28, 28, 1), labels


def train(model, images, labels, arguments, callbacks=()):
    order = np.random.default_rng(arguments.seed)
    rows = np.concatenate([order.permutation(len(images)) for _ in range(arguments.epochs)])
    rate = keras.optimizers.schedules.CosineDecay(arguments.rate, len(rows) // BATCH)
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.Adam(rate), loss)
    model.fit(images[rows], labels[rows], BATCH, shuffle=False, callbacks=callbacks, verbose=0)
    return model


def accuracy(model, images, labels):
    return float(np.mean(model.predict(images, 500, verbose=0).argmax(axis=1) == labels))


def in_litert(model):
    """A function that runs one image `CALLS` times, with LiteRT's defaults on one thread."""
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
        warnings.simplefilter("ignore", pruner.PruningWarning)  # No blocks are zero, as intended.
        path = Path(folder, "model.tflite")
        pruner.export_litert(model, path)
        interpreter = Interpreter(model_content=path.read_bytes(), num_threads=1)
    image = np.random.default_rng(0).random((1, 28, 28, 1), np.float32)
    interpreter.allocate_tensors()
    interpreter.set_tensor(interpreter.get_input_details()[0]["index"], image)
    return lambda: [interpreter.invoke() for _ in range(CALLS)]


def least_amount(speedup):
    """Latency depends on the widths alone, so untrained networks will do."""
    dense = network(0)
    run_dense = in_litert(dense)
    for amount in AMOUNTS:
        small, _ = pruner.shrink_model(dense, pruner.Recipe(shrink=amount))
        seconds = median_seconds({"dense": run_dense, "small": in_litert(small)})
        if seconds["dense"] >= speedup * seconds["small"]:
            break
    return amount


def widths(model):
    return "-".join(str(weight.shape[-1]) for weight in model.weights if weight.name == "kernel")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=fashion_mnist.DEBIAN_FOLDER)
    parser.add_argument("--test", action="store_true", help="also score the test images")
    parser.add_argument("--speedup", type=float, default=3)
    parser.add_argument("--shrink", type=float, help="a fixed amount, in place of --speedup")
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--rate", type=float, default=0.005, help="Adam's, before cosine decay")
    parser.add_argument("--images", type=int, help="train on only so many")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()

    images, labels = load(arguments.data, "train")
    splits = {"Held out": (images[:HELD_OUT], labels[:HELD_OUT])}
    if arguments.test:
        splits["Test"] = load(arguments.data, "t10k")
    images, labels = (values[HELD_OUT:][: arguments.images] for values in (images, labels))
    fit = functools.partial(train, images=images, labels=labels, arguments=arguments)

    amount = arguments.shrink or least_amount(arguments.speedup)
    pruning = pruner.PruningCallback(pruner.Recipe(shrink=amount))
    small, _ = pruner.shrink_model(fit(network(arguments.seed), callbacks=[pruning]))
    models = {
        "Dense": fit(network(arguments.seed)),
        f"`shrink: {amount:g}` in training": small,
        "Those widths from scratch": fit(keras.models.clone_model(small)),
    }
    seconds = median_seconds({name: in_litert(model) for name, model in models.items()}, rounds=21)
    rows = [
        [
            name,
            widths(model),
            f"{model.count_params():,}",
            *(f"{accuracy(model, *split):.2%}" for split in splits.values()),
            f"{seconds[name] / CALLS * 1e6:.0f}",
            f"{seconds['Dense'] / seconds[name]:.1f}",
        ]
        for name, model in models.items()
    ]
    print_table(["Network", "Widths", "Weights", *splits, "LiteRT, µs", "Times as fast"], rows)


if __name__ == "__main__":
    main()
