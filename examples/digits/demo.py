"""Prunes one digit classifier in blocks, and shrinks another so that it runs faster: make demo"""

from pathlib import Path

import keras
import numpy as np
from keras import layers

import pruner
from examples.digits import data

BLOCK_RECIPES = {
    "by magnitude": "configs/digits.yaml",
    "calibrated": "examples/digits/calibrated.yaml",
}


def run(path: str) -> str:
    """Do what the command does with a recipe, and return the file that it wrote."""
    recipe = pruner.Recipe.from_yaml(path)
    print(f"\n$ pruner prune {path} --force\n")
    print(pruner.prune_checkpoint(recipe.input, recipe.output, recipe, force=True))
    return recipe.output


def convolutional_network(images: np.ndarray, labels: np.ndarray) -> keras.Model:
    keras.utils.set_random_seed(0)
    model = keras.Sequential(
        [
            keras.Input([64]),
            layers.Reshape([8, 8, 1]),
            layers.Conv2D(64, 3, padding="same", activation="relu"),
            layers.Conv2D(128, 3, padding="same", activation="relu"),
            layers.MaxPooling2D(),
            layers.Conv2D(128, 3, activation="relu"),
            layers.Flatten(),
            layers.Dense(10, activation="softmax"),
        ]
    )
    model.compile("adam", "sparse_categorical_crossentropy")
    model.fit(images, labels, epochs=8, verbose=0)
    return model


def main() -> None:
    images, test_images, labels, test_labels = data.load()
    Path("out").mkdir(exist_ok=True)
    np.savez("out/digits-samples.npz", images[:512])
    np.savez("out/digits-test.npz", images=test_images, labels=test_labels)

    files = {"dense": "examples/digits/model.keras"}
    files |= {name: run(path) for name, path in BLOCK_RECIPES.items()}
    print(f"\nAccuracy on {len(test_labels)} held-out digits")
    for name, file in files.items():
        predicted = np.argmax(keras.saving.load_model(file)(test_images), axis=1)
        print(f"  {name:<13}{np.mean(predicted == test_labels):6.1%}  {file}")

    print("\nZeros are no faster by themselves. Training a convolutional network to shrink...")
    convolutional_network(images, labels).save("out/digits-convolutional.keras")
    run("examples/digits/shrunk.yaml")


if __name__ == "__main__":
    main()
