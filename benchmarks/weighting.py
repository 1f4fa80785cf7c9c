"""What weighting each fit by the output's gradient gains, on models that had no part in tuning it.

Each recipe runs twice: as it is, and as for a model that has no gradients.
"""

import argparse
import tempfile
from contextlib import nullcontext
from pathlib import Path
from time import perf_counter
from unittest import mock

import keras
from keras import layers

from benchmarks import calibration_images, fashion_mnist
from benchmarks.timing import print_table
from pruner import Recipe, prune_checkpoint, prune_model, shrink_model
from pruner.methods.importance import Importance


def both_ways(name, run):
    cells = [name]
    for is_weighted in (False, True):
        started = perf_counter()
        with nullcontext() if is_weighted else mock.patch.object(Importance, "measure"):
            found = run()
        cells += [f"{found.pruned:.3f}", f"{perf_counter() - started:.0f} s"]
    return [*cells, found.metric]


def transformer(width=64, depth=3):
    """Return a vision transformer of 16 patches, whose head reads only the first token."""
    images = keras.Input([784])
    patches = layers.Conv2D(width, 7, 7, name="first")(layers.Reshape([28, 28, 1])(images))
    positions = layers.EinsumDense(
        "btw,tw->btw", (16, width), bias_axes="tw", kernel_initializer="ones", name="position"
    )
    x = positions(layers.Reshape([16, width])(patches))
    for _ in range(depth):
        normed = layers.LayerNormalization()(x)
        x += layers.MultiHeadAttention(4, width // 4)(normed, normed)
        x += layers.Dense(width)(layers.Dense(4 * width, "gelu")(layers.LayerNormalization()(x)))
    return keras.Model(images, layers.Dense(10, name="last")(layers.LayerNormalization()(x[:, 0])))


def keras_rows(make_model, name, folder):
    images, labels = fashion_mnist.load(folder, "train")
    test = fashion_mnist.load(folder, "t10k")
    keras.utils.set_random_seed(0)
    model = make_model()
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile("adam", loss, jit_compile=make_model is transformer)
    model.fit(images, labels, batch_size=128, epochs=3, verbose=0)
    dense = model.get_weights()
    whole = [x.name for x in model.layers if x.name in ("first", "position", "last")]
    rules = [{"match": [f"{layer}/*" for layer in whole], "skip": True}]

    def shrunk():
        _, report = shrink_model(model, Recipe(shrink=0.75, rules=rules), images[:512], test)
        return report.comparison

    def blocks(sparsity):
        recipe = Recipe(sparsity=sparsity, block=(4, 4), rules=rules)
        found = prune_model(model, recipe, images[:512], test).comparison
        model.set_weights(dense)
        return found

    print(f"{name}: the accuracy is {shrunk().dense:.3f} before pruning.\n")
    yield both_ways(f"{name}, shrink: 0.75", shrunk)
    for sparsity in (0.7, 0.85):
        yield both_ways(f"{name}, {sparsity:.0%} in 4×4", lambda s=sparsity: blocks(s))


def embedding_rows(corpora):
    recipe = Recipe(
        sparsity=0.5,
        block=(4, 1),
        pooling="l2",
        calibration={"data": corpora / "sst-2/train.txt"},
        evaluation={"data": corpora / "sst-2/dev.jsonl", "metric": "cosine"},
    )

    def run():
        with tempfile.TemporaryDirectory() as folder:
            model = "hf://sentence-transformers/all-MiniLM-L6-v2"
            return prune_checkpoint(model, Path(folder, "pruned"), recipe).comparison

    yield both_ways("all-MiniLM-L6-v2, 50% in 4×1", run)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpora", type=Path, nargs="?", help="without it, only Keras is run")
    parser.add_argument("--data", type=Path, default=fashion_mnist.DEBIAN_FOLDER)
    options = parser.parse_args()
    rows = [
        *keras_rows(transformer, "Keras transformer", options.data),
        *keras_rows(calibration_images.network, "Keras convolutional network", options.data),
        *(embedding_rows(options.corpora) if options.corpora else ()),
    ]
    print_table(["Model and recipe", "Unweighted", "Time", "Weighted", "Time", "Metric"], rows)


if __name__ == "__main__":
    main()
