"""Tiny residual networks. Each is built without the layers in `skip`, which gives the oracle."""

import keras
import numpy as np
from keras import layers

from pruner.models.keras.weights import model_weights
from tests.pruner.models.keras.channels.oracle import randomize


def resnet(skip=()):
    inputs = keras.Input((4, 4, 3))
    x = layers.Conv2D(4, 1, activation="relu", name="stem")(inputs)
    for name in (name for name in ("block1", "block2", "block3") if name not in skip):
        shortcut = layers.Conv2D(8, 1, name=f"{name}_0_conv")(x) if name == "block1" else x
        y = layers.Conv2D(6, 3, padding="same", name=f"{name}_1_conv")(x)
        y = layers.ReLU()(layers.BatchNormalization(name=f"{name}_1_bn")(y))
        y = layers.Conv2D(8, 1, name=f"{name}_2_conv")(y)
        x = layers.Activation("relu")(layers.Add()([shortcut, y]))
    return keras.Model(inputs, layers.Dense(3, name="head")(layers.GlobalAveragePooling2D()(x)))


def pre_norm(x, name):
    y = layers.LayerNormalization(name=f"{name}_norm1")(x)
    x = x + layers.MultiHeadAttention(2, 4, name=f"{name}_attention")(y, y)
    y = layers.Dense(12, "gelu", name=f"{name}_up")(layers.LayerNormalization(name=f"{name}_n2")(x))
    return x + layers.Dense(8, name=f"{name}_down")(y)


def post_norm(x, name):
    y = layers.MultiHeadAttention(2, 4, name=f"{name}_attention")(x, x)
    x = layers.LayerNormalization(name=f"{name}_norm1")(layers.Add()([x, layers.Dropout(0.5)(y)]))
    y = layers.Dense(8, name=f"{name}_down")(layers.Dense(12, "relu", name=f"{name}_up")(x))
    return layers.LayerNormalization(name=f"{name}_norm2")(layers.Add()([x, y]))


def parallel(x, name):
    y = layers.LayerNormalization(name=f"{name}_norm")(x)
    attended = layers.MultiHeadAttention(2, 4, name=f"{name}_attention")(y, y)
    return x + attended + layers.Dense(8, name=f"{name}_mlp")(y)


class Encoder(keras.Layer):
    def __init__(self, **options):
        super().__init__(**options)
        self.supports_masking = True
        self.attention = layers.MultiHeadAttention(2, 4, name="attention")
        self.up, self.down = layers.Dense(12, "relu", name="up"), layers.Dense(8, name="down")
        self.norm = layers.LayerNormalization(name="norm")

    def call(self, x):
        x = self.norm(x + self.attention(x, x))
        return x + self.down(self.up(x))


def custom(x, name):
    return Encoder(name=name)(x)


def nested(x, name):
    inputs = keras.Input(x.shape[1:])
    return keras.Model(inputs, post_norm(inputs, "inner"), name=name)(x)


def transformer(layer, skip=(), masked=False):
    tokens = keras.Input((5,), dtype="int32")
    x = layers.Embedding(5, 8, mask_zero=masked, name="embedding")(tokens)
    for name in (name for name in ("layer0", "layer1") if name not in skip):
        x = layer(x, name)
    if layer is not post_norm:
        x = layers.LayerNormalization(name="final")(x)
    return keras.Model(tokens, layers.Dense(3, name="head")(layers.GlobalAveragePooling1D()(x)))


def sequential(skip=()):
    blocks = [Encoder(name=name) for name in ("layer0", "layer1") if name not in skip]
    return keras.Sequential([keras.Input((5, 8)), *blocks, layers.Dense(3, name="head")])


def with_backbone(skip=()):
    body = resnet([name.removeprefix("body/") for name in skip])
    body.name = "body"
    return keras.Sequential([keras.Input((4, 4, 3)), body, layers.Dense(2, name="top")])


def dense_and_skipped(build, skip):
    """Return a random model, and one that was written without `skip` and has the same weights."""
    dense, expected = randomize(build(), np.random.default_rng(0)), build(skip=skip)
    values = {weight.info.name: weight.variable for weight in model_weights(dense)}
    for weight in model_weights(expected):
        weight.variable.assign(values[weight.info.name])
    return dense, expected
