"""Accuracy of a convolutional Fashion-MNIST network, pruned to 4×4 blocks at 70% in one shot."""

import argparse
import sys
from pathlib import Path

import keras
import numpy as np
from keras import layers

from benchmarks import fashion_mnist
from benchmarks.timing import print_table
from pruner import Recipe, prune_model

METHODS = ("magnitude", "wanda", "reconstruct")
SAMPLES, RECOVERY_SAMPLES = 512, 58_000


def network():
    return keras.Sequential(
        [
            keras.Input([784]),
            layers.Reshape([28, 28, 1]),
            layers.Conv2D(16, 3, strides=2, padding="same", activation="relu", name="first"),
            layers.Conv2D(32, 3, strides=2, padding="same", activation="relu"),
            layers.Conv2D(64, 3, strides=2, padding="same", activation="relu"),
            layers.Flatten(),
            layers.Dense(128, activation="relu"),
            layers.Dense(10, name="last"),
        ]
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=fashion_mnist.DEBIAN_FOLDER)
    folder = parser.parse_args().data
    images, labels = fashion_mnist.load(folder, "train")
    test_images, test_labels = fashion_mnist.load(folder, "t10k")
    keras.utils.set_random_seed(0)
    model = network()
    model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    model.fit(images, labels, batch_size=128, epochs=3, verbose=0)
    dense = model.get_weights()

    def accuracy():
        guesses = model.predict(test_images, batch_size=500, verbose=0).argmax(axis=1)
        return f"{np.mean(guesses == test_labels):.1%}"

    rows = [("dense", accuracy())]
    rules = [{"match": ["first/*", "last/*"], "skip": True}]
    runs = {method: ({"method": method}, SAMPLES) for method in METHODS}
    runs["recover"] = {"recover": {"epochs": 4}}, RECOVERY_SAMPLES
    for name, (settings, samples) in runs.items():
        model.set_weights(dense)
        recipe = Recipe(sparsity=0.7, block=(4, 4), rules=rules, **settings)
        report = prune_model(model, recipe, images[:samples], evaluation=images[-2000:])
        rows.append((name, accuracy()))
        print(name, report.comparison, *report.remarks, file=sys.stderr)
    print_table(["Method", "Accuracy"], rows)


if __name__ == "__main__":
    main()
