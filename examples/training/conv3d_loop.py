"""Prunes a Conv3D network in a custom loop: python -m examples.training.conv3d_loop

The network learns along which axis a bright rod runs through a noisy volume.
"""

import keras
import numpy as np
import tensorflow as tf
from keras import layers

import pruner

SIDE, STEPS = 6, 150


def rods(rng: np.random.Generator, count: int) -> tuple[np.ndarray, np.ndarray]:
    volumes = rng.normal(scale=0.3, size=(count, SIDE, SIDE, SIDE, 1)).astype("float32")
    axes = rng.integers(3, size=count)
    for volume, axis in zip(volumes, axes, strict=True):
        np.moveaxis(volume, axis, 0)[:, rng.integers(1, SIDE - 1), rng.integers(1, SIDE - 1)] += 2
    return volumes, axes


def main() -> None:
    keras.utils.set_random_seed(0)
    rng = np.random.default_rng(0)
    model = keras.Sequential(
        [
            keras.Input([SIDE, SIDE, SIDE, 1]),
            layers.Conv3D(8, 3, activation="relu", name="stem"),
            layers.Conv3D(16, 3, activation="relu", name="conv"),
            layers.GlobalMaxPooling3D(),
            layers.Dense(3, name="head"),
        ]
    )
    optimizer = keras.optimizers.Adam(1e-2)
    loss_of = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    recipe = pruner.Recipe(
        block=(4, 4),
        rules=[{"match": "conv/kernel", "sparsity": 0.75}],
        schedule={"begin_step": 20, "end_step": 100, "frequency": 10},
    )
    hook = pruner.PruningHook(model, recipe)

    @tf.function
    def train_step(volumes: tf.Tensor, axes: tf.Tensor) -> None:
        with tf.GradientTape() as tape:
            loss = loss_of(axes, model(volumes, training=True))
        optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)
        hook.step()

    for _ in range(STEPS):
        train_step(*rods(rng, 32))

    volumes, axes = rods(rng, 500)
    print(hook.report())
    print(f"Test accuracy: {np.mean(np.argmax(model(volumes), axis=1) == axes):.1%}")


if __name__ == "__main__":
    main()
