"""Small models and data for the calibration tests."""

import keras
import numpy as np


def correlated(*shape, seed=0):
    """Samples whose features differ in size and resemble each other, as activations do."""
    size, fixed = shape[-1], np.random.default_rng(99)
    mixing = (np.eye(size) + fixed.normal(size=(size, size)) / 2) * fixed.uniform(0.2, 2, size)
    return (np.random.default_rng(seed).normal(size=shape) @ mixing + 0.5).astype("float32")


def sequential(shape, *layers):
    keras.utils.set_random_seed(0)
    return keras.Sequential([keras.Input(shape), *layers])


def dense(units, name, activation=None, **options):
    kernel, bias = (keras.initializers.RandomNormal(stddev=0.3, seed=units + n) for n in (0, 1))
    return keras.layers.Dense(
        units, activation, name=name, kernel_initializer=kernel, bias_initializer=bias, **options
    )


def mlp(**options):
    return sequential([16], dense(24, "a", "relu", **options), dense(8, "b", **options))


def relative_error(actual, expected):
    actual, expected = (np.asarray(values, "float64") for values in (actual, expected))
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def weight_bytes(model):
    return [variable.numpy().tobytes() for variable in model.variables]
