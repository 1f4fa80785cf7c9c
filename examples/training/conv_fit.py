"""Prunes a convolutional network during `fit`: python -m examples.training.conv_fit"""

import keras
import numpy as np
from keras import layers

import pruner
from examples.digits import data


def main() -> None:
    keras.utils.set_random_seed(0)
    train_images, test_images, train_labels, test_labels = data.load()
    model = keras.Sequential(
        [
            keras.Input([64]),
            layers.Reshape([8, 8, 1]),
            layers.Conv2D(16, 3, activation="relu", name="stem"),
            layers.Conv2D(32, 3, activation="relu", name="conv"),
            layers.Flatten(),
            layers.Dense(64, activation="relu", name="hidden"),
            layers.Dense(10, activation="softmax", name="head"),
        ]
    )
    model.compile(keras.optimizers.Adam(3e-3), "sparse_categorical_crossentropy")

    # With no schedule, the ramp is fitted to these 10 epochs.
    recipe = pruner.Recipe(
        sparsity=0.8, block=(4, 4), rules=[{"match": ["stem/*", "head/*"], "skip": True}]
    )
    pruning = pruner.PruningCallback(recipe)
    model.fit(train_images, train_labels, epochs=10, callbacks=[pruning], verbose=2)

    print(pruning.report())
    print(f"Test accuracy: {np.mean(np.argmax(model(test_images), axis=1) == test_labels):.1%}")


if __name__ == "__main__":
    main()
