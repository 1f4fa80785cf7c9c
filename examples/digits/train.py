"""Trains model.keras, the demo's digit classifier: python -m examples.digits.train"""

from pathlib import Path

import keras

from examples.digits import data


def main() -> None:
    keras.utils.set_random_seed(0)
    images, test_images, labels, test_labels = data.load()
    model = keras.Sequential(
        [
            keras.Input((64,)),
            keras.layers.Dense(256, activation="relu", name="hidden_1"),
            keras.layers.Dense(128, activation="relu", name="hidden_2"),
            keras.layers.Dense(10, activation="softmax", name="head"),
        ],
        name="digits",
    )
    model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])
    model.fit(images, labels, epochs=40, verbose=0)
    print(f"Test accuracy: {model.evaluate(test_images, test_labels, verbose=0)[1]:.1%}")
    model.save(Path(__file__).with_name("model.keras"))


if __name__ == "__main__":
    main()
