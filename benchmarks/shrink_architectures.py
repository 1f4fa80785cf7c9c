"""Well-known architectures at `shrink: 0.5`, each checked and then reloaded.

    python -m benchmarks.shrink_architectures [ResNet50 ...]

The weights are random. "Error" is the largest difference between a random cut and the full-size
model with those units silenced, over its largest output. "Reloaded" is the difference between
the shrunk model and its saved file, in a process that cannot import pruner.
"""

import argparse
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path

import keras
import numpy as np
from keras import layers

from benchmarks.timing import print_table
from pruner import Recipe, shrink_model
from pruner.models.keras.channels import cut_model, find_groups
from tests.pruner.models.keras.channels import oracle

RELOAD = """
import sys
sys.modules["pruner"] = None  # Importing it is now an error.
import keras, numpy as np
for name in sys.argv[1:]:
    np.save(f"{name}.out.npy", keras.saving.load_model(f"{name}.keras")(np.load(f"{name}.in.npy")))
"""


def application(name: str) -> keras.Model:
    build = getattr(keras.applications, name)
    return build(weights=None, input_shape=(32, 32, 3), classes=10, classifier_activation=None)


def unet() -> keras.Model:
    def block(x: keras.KerasTensor, width: int) -> keras.KerasTensor:
        for _ in range(2):
            x = layers.Conv3D(width, 3, padding="same", use_bias=False)(x)
            x = layers.ReLU()(layers.BatchNormalization()(x))
        return x

    x = inputs = keras.Input((8, 8, 8, 1))
    skips = []
    for width in 8, 16:
        skips.append(block(x, width))
        x = layers.MaxPooling3D()(skips[-1])
    x = block(x, 32)
    for width in 16, 8:
        x = layers.Conv3DTranspose(width, 2, strides=2)(x)
        x = block(layers.Concatenate()([x, skips.pop()]), width)
    return keras.Model(inputs, layers.Conv3D(3, 1)(x))


def transformer() -> keras.Model:
    tokens = keras.Input((16,), dtype="int32")
    x = layers.Embedding(100, 64)(tokens)
    for _ in range(2):
        y = layers.LayerNormalization()(x)
        x = x + layers.MultiHeadAttention(4, 16)(y, y, use_causal_mask=True)
        y = layers.Dense(256, activation="gelu")(layers.LayerNormalization()(x))
        x = x + layers.Dense(64)(y)
    return keras.Model(tokens, layers.Dense(10)(layers.GlobalAveragePooling1D()(x)))


APPLICATIONS = "ResNet50 MobileNetV2 MobileNetV3Small DenseNet121 EfficientNetB0 ConvNeXtTiny"
ARCHITECTURES: dict[str, Callable[[], keras.Model]] = {
    **{name: partial(application, name) for name in APPLICATIONS.split()},
    "UNet3D": unet,
    "Transformer": transformer,
}


def measure(names: Iterable[str], folder: Path) -> dict[str, dict[str, float]]:
    rng = np.random.default_rng(0)
    results, expected = {}, {}
    for name in names:
        model = oracle.randomize(ARCHITECTURES[name](), rng)
        groups = find_groups(model)
        kept = oracle.keep(groups, rng)
        samples = oracle.samples_for(model, rng)
        cut = oracle.run(cut_model(model, kept, {}), samples)
        small, _ = shrink_model(model, Recipe(shrink=0.5))
        expected[name] = oracle.run(small, samples)
        results[name] = {
            "free": len(kept),
            "whole": len(groups) - len(kept),
            "before": model.count_params(),
            "after": small.count_params(),
            "error": oracle.relative_error(cut, oracle.run_silenced(model, kept, samples)),
        }
        small.save(folder / f"{name}.keras")
        np.save(folder / f"{name}.in.npy", samples)

    subprocess.run([sys.executable, "-c", RELOAD, *results], cwd=folder, check=True)
    for name, result in results.items():
        outputs = np.load(folder / f"{name}.out.npy")
        result["reloaded"] = oracle.relative_error([outputs], expected[name])
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", default=ARCHITECTURES, help=", ".join(ARCHITECTURES))
    with tempfile.TemporaryDirectory() as folder:
        results = measure(parser.parse_args().names, Path(folder))
    print_table(
        ["Model", "Groups cut", "Whole", "Parameters", "After", "Removed", "Error", "Reloaded"],
        (
            [
                name,
                *(f"{result[key]:,}" for key in ("free", "whole", "before", "after")),
                f"{1 - result['after'] / result['before']:.0%}",
                *(f"{result[key]:.0e}" for key in ("error", "reloaded")),
            ]
            for name, result in results.items()
        ),
    )


if __name__ == "__main__":
    main()
