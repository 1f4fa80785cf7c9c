"""Models with block-sparse kernels, masked with NumPy alone."""

import keras
import numpy as np


def masked(kernel, block, sparsity, seed=0):
    """Zero random blocks of the last two axes."""
    rows, columns = kernel.shape[-2:]
    grid = (*kernel.shape[:-2], -(-rows // block[0]), -(-columns // block[1]))
    kept = np.random.default_rng(seed).random(grid) >= sparsity
    return np.where(kept.repeat(block[0], -2).repeat(block[1], -1)[..., :rows, :columns], kernel, 0)


def sparsify(model, block, sparsity=0.9):
    for seed, weight in enumerate(model.trainable_weights):
        values = np.random.default_rng(seed).normal(0, 0.2, weight.shape)
        weight.assign(masked(values, block, sparsity, seed) if "kernel" in weight.name else values)
    return model


def dense_model(inputs, units, block, sparsity=0.9, **options):
    model = keras.Sequential([keras.Input((inputs,)), keras.layers.Dense(units, **options)])
    return sparsify(model, block, sparsity)


def random_input(*shape):
    return np.random.default_rng(1).standard_normal(shape, np.float32)
