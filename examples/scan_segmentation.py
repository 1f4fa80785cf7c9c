"""Trains a small 3-D U-Net on patches, shrinks it, and segments a whole scan with both.

Run it with `python examples/scan_segmentation.py`. The scans are synthetic: bright balls in noise.
"""

import argparse
import time

import keras
import numpy as np
from keras import layers

import pruner
from pruner import ops


def synthetic_scan(shape, rng):
    """A scan and its true mask, each `[1, *shape, 1]`. Noise defeats a plain threshold."""
    positions = np.ogrid[tuple(slice(length) for length in shape)]
    mask = np.zeros(shape, bool)
    for _ in range(1 + mask.size // 2000):
        centre, radius = rng.uniform(0, shape), rng.uniform(3, 7)
        mask |= sum((p - c) ** 2 for p, c in zip(positions, centre, strict=True)) < radius**2
    scan = np.where(mask, 1, -1) + rng.normal(0, 1.5, shape)
    return [volume[None, ..., None].astype(np.float32) for volume in (scan, mask)]


def patches_of(volume, size):
    patches = ops.extract_volume_patches(volume, size, size, "VALID")
    return patches.numpy().reshape(-1, size, size, size, 1)


def unet(window, width):
    def convolve(x, filters):
        return layers.Conv3D(filters, 3, padding="same", activation="relu")(x)

    scan = keras.Input((window, window, window, 1))
    fine = convolve(scan, width)
    coarse = convolve(convolve(layers.MaxPooling3D()(fine), 2 * width), 2 * width)
    coarse = layers.Conv3DTranspose(width, 2, strides=2, activation="relu")(coarse)
    joined = convolve(layers.Concatenate()([fine, coarse]), width)
    return keras.Model(scan, layers.Conv3D(1, 1, activation="sigmoid")(joined))


def dice(found, mask):
    return 2 * np.sum(found * mask) / (np.sum(found) + np.sum(mask))


def segment(model, scan, window):
    """The voxels that the model marks, and the seconds that took."""
    start = time.perf_counter()
    scores = ops.sliding_window(model, scan, window, window // 2, batch_size=4)
    return scores.numpy() > 0.5, time.perf_counter() - start


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", type=int, nargs=3, default=[100, 100, 75], help="of the scan")
    parser.add_argument("--window", type=int, default=16, help="an even number")
    parser.add_argument("--width", type=int, default=16, help="filters in the first layer")
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args(arguments)
    keras.utils.set_random_seed(options.seed)
    rng, window = np.random.default_rng(options.seed), options.window

    patches, masks = (patches_of(v, window) for v in synthetic_scan([5 * window] * 3, rng))
    model = unet(window, options.width)
    model.compile(keras.optimizers.Adam(3e-3), "binary_crossentropy")
    model.fit(patches, masks, batch_size=4, epochs=options.epochs, verbose=2)

    small, report = pruner.shrink_model(model, pruner.Recipe(shrink=0.5), calibration=patches)
    print(report)

    scan, mask = synthetic_scan(options.shape, rng)
    for name, network in (("Dense", model), ("Shrunk", small)):
        segment(network, scan, window)  # The first call also traces the model.
        found, seconds = segment(network, scan, window)
        print(
            f"{name}: {network.count_params():,} parameters, "
            f"Dice {dice(found, mask):.3f}, {seconds:.2f} s"
        )


if __name__ == "__main__":
    main()
