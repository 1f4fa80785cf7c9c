"""Prunes the digit classifier from two recipes, and scores the files that result: make demo"""

from pathlib import Path

import keras
import numpy as np

import pruner
from examples.digits import data

RECIPES = {
    "by magnitude": Path("configs/digits.yaml"),
    "calibrated": Path("examples/digits/calibrated.yaml"),
}


def main() -> None:
    images, test_images, _, test_labels = data.load()
    Path("out").mkdir(exist_ok=True)
    np.savez("out/digits-samples.npz", images[:512])

    files = {"dense": "examples/digits/model.keras"}
    for name, path in RECIPES.items():
        recipe = pruner.Recipe.from_yaml(path)
        print(f"\n$ pruner prune {path} --force\n")
        print(pruner.prune_checkpoint(recipe.input, recipe.output, recipe, force=True))
        files[name] = recipe.output

    print(f"\nAccuracy on {len(test_labels)} held-out digits")
    for name, file in files.items():
        predicted = np.argmax(keras.saving.load_model(file)(test_images), axis=1)
        print(f"  {name:<13}{np.mean(predicted == test_labels):6.1%}  {file}")


if __name__ == "__main__":
    main()
