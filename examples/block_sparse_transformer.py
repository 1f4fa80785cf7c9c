"""Trains a Keras transformer with and without pruning, makes it block-sparse, and times both.

Run it with `python -m examples.block_sparse_transformer`; docs/guides/block-sparse-transformer.md
explains the steps. The data is Fashion-MNIST, by Zalando Research.
"""

import argparse
from pathlib import Path

import keras
import numpy as np
from keras import layers

import pruner
from benchmarks import fashion_mnist
from benchmarks.block_sparse_timing import seconds_by_mode
from benchmarks.timing import print_table

TOKENS = 7  # An image is read as seven strips of four rows each.
BATCH = 128
SERVING_BATCHES = (1, 16, 128)


@keras.saving.register_keras_serializable("examples")
class EncoderLayer(keras.Layer):
    def __init__(self, width, **kwargs):
        super().__init__(**kwargs)
        self.attention = layers.MultiHeadAttention(8, width // 8, name="attention")
        self.up = layers.Dense(2 * width, "gelu", name="up")
        self.down = layers.Dense(width, name="down")
        self.attention_norm = layers.LayerNormalization()
        self.mlp_norm = layers.LayerNormalization()

    def build(self, shape):
        self.attention.build(shape, shape)
        for layer in (self.attention_norm, self.mlp_norm, self.up):
            layer.build(shape)
        self.down.build(self.up.compute_output_shape(shape))

    def call(self, x):
        normed = self.attention_norm(x)
        x = x + self.attention(normed, normed)
        return x + self.down(self.up(self.mlp_norm(x)))


def make_model(width, depth):
    images = keras.Input((784,))
    # Each strip has a projection of its own, which also tells the model where the strip lies.
    embed = layers.EinsumDense("btp,tpw->btw", (TOKENS, width), bias_axes="tw", name="embedding")
    x = embed(layers.Reshape((TOKENS, -1))(images))
    for number in range(depth):
        x = EncoderLayer(width, name=f"encoder_{number}")(x)
    x = layers.GlobalAveragePooling1D()(layers.LayerNormalization()(x))
    return keras.Model(images, layers.Dense(10, "softmax", name="head")(x))


def train(images, labels, options, callbacks=()):
    keras.utils.set_random_seed(options.seed)
    model = make_model(options.width, options.depth)
    chosen = np.resize(np.random.default_rng(0).permutation(len(images)), options.steps * BATCH)
    warm_up = options.steps // 10
    rate = keras.optimizers.schedules.CosineDecay(
        0.0, options.steps - warm_up, warmup_target=1e-3, warmup_steps=warm_up
    )
    # Without XLA, TensorFlow multiplies each of these short sequences on its own, which is slow.
    model.compile(keras.optimizers.Adam(rate), "sparse_categorical_crossentropy", jit_compile=True)
    model.fit(images[chosen], labels[chosen], BATCH, verbose=0, callbacks=list(callbacks))
    return model


def accuracy(model, images, labels):
    return np.mean(model.predict(images, BATCH, verbose=0).argmax(axis=1) == labels)


def parse(arguments):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=fashion_mnist.DEBIAN_FOLDER, help="IDX files")
    parser.add_argument("--out", type=Path, default=Path("out/block-sparse-transformer.keras"))
    parser.add_argument("--width", type=int, default=512)
    parser.add_argument("--depth", type=int, default=1)
    parser.add_argument("--block", type=int, default=32)
    parser.add_argument("--sparsity", type=float, default=0.9)
    parser.add_argument("--steps", type=int, default=300, help="for each of the two models")
    parser.add_argument("--batches", type=int, nargs="+", default=SERVING_BATCHES, help="to time")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args(arguments)
    if not options.data.is_dir():
        parser.error(
            f"{options.data} is missing: run `apt install dataset-fashion-mnist`, or give the "
            "folder of the four .gz files as --data"
        )
    return options


def main(arguments=None):
    options = parse(arguments)
    images, labels = fashion_mnist.load(options.data, "train")
    test_images, test_labels = fashion_mnist.load(options.data, "t10k")
    recipe = pruner.Recipe(
        sparsity=options.sparsity,
        block=(options.block, options.block),
        balanced=True,
        rules=[{"match": f"{name}/*", "skip": True} for name in ("embedding", "head")],
    )

    print("Training the dense model")
    dense = train(images, labels, options)
    print("Training the same model while pruning it")
    pruned = train(images, labels, options, [pruner.PruningCallback(recipe)])
    fast = pruner.to_block_sparse(pruned, samples=test_images[: max(options.batches)])
    print(fast.block_sparse_report, end="\n\n")
    options.out.parent.mkdir(parents=True, exist_ok=True)
    fast.save(options.out)

    models = {"Dense": dense, "Block-sparse": fast}
    # Each model is timed at its best, with or without XLA.
    times = [seconds_by_mode(models, test_images[:size], 3) for size in options.batches]
    print_table(
        ["Model", "Weights", "Test accuracy", *(f"Batch {size}" for size in options.batches)],
        [
            [
                name,
                f"{model.count_params():,}",
                f"{accuracy(model, test_images, test_labels):.2%}",
                *(f"{min(each[name]) * 1000:.2f} ms" for each in times),
            ]
            for name, model in models.items()
        ],
    )
    for size, each in zip(options.batches, times, strict=True):
        print(f"Batch {size}: {min(each['Dense']) / min(each['Block-sparse']):.1f} times as fast")


if __name__ == "__main__":
    main()
