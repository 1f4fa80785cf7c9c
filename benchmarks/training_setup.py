"""The Fashion-MNIST run that the training benchmarks share, for Keras 3 and for tf-keras.

A seed fixes the initial weights and the order of the batches, whichever Keras trains.
"""

import itertools

import numpy as np
import tensorflow as tf

WIDTHS = (784, 512, 256, 10)
BATCH, STEPS_PER_EPOCH, EPOCHS = 128, 469, 10
RAMP = {"begin_step": 469, "end_step": 3269, "frequency": 100}
SKIP_HEAD = [{"match": "head/*", "skip": True}]


def network(keras, seed, wrap_hidden=lambda layer: layer, jit_compile=False):
    """A compiled ReLU network whose layers are hidden_1, hidden_2 and head."""
    rng, layers = np.random.default_rng(seed), []
    names = ("hidden_1", "hidden_2", "head")
    for name, shape in zip(names, itertools.pairwise(WIDTHS), strict=True):
        glorot = rng.uniform(-1, 1, shape) * np.sqrt(6 / sum(shape))
        layer = keras.layers.Dense(
            shape[1],
            activation=None if name == "head" else "relu",
            kernel_initializer=lambda shape, dtype, start=glorot: tf.constant(start, dtype),
            name=name,
        )
        layers.append(layer if name == "head" else wrap_hidden(layer))
    model = keras.Sequential([keras.Input(WIDTHS[:1]), *layers])
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile("adam", loss, jit_compile=jit_compile)
    return model


def batches(images, labels, seed):
    rng = np.random.default_rng(seed)
    shape = (STEPS_PER_EPOCH, BATCH)
    order = np.concatenate([np.resize(rng.permutation(len(images)), shape) for _ in range(EPOCHS)])
    images, labels = tf.constant(images), tf.constant(labels)
    # With autotuning, any fit, pruned or not, can sit idle for many seconds as it returns.
    options = tf.data.Options()
    options.autotune.enabled = False
    indices = tf.data.Dataset.from_tensor_slices(order).with_options(options)
    return indices.map(lambda at: (tf.gather(images, at), tf.gather(labels, at)))


def fit(model, data, callbacks, epochs=EPOCHS):
    model.fit(
        data,
        epochs=epochs,
        steps_per_epoch=STEPS_PER_EPOCH,
        shuffle=False,
        callbacks=callbacks,
        verbose=0,
    )


def outcome(model, images, labels):
    """The accuracy, and the share of zeros in the two hidden kernels, both in percent."""
    hidden = [w for w in model.get_weights() if w.ndim == 2 and w.shape[1] in WIDTHS[1:3]]
    return {
        "accuracy": 100 * float(np.mean(np.argmax(model(images), axis=1) == labels)),
        "zeros": 100 * sum(int(np.sum(w == 0)) for w in hidden) / sum(w.size for w in hidden),
    }
