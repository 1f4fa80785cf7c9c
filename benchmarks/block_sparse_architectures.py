"""Keras models as their users write them, for the benchmarks and tests of block-sparse layers."""

import keras
from keras import layers


@keras.saving.register_keras_serializable("benchmarks")
class TransformerLayer(keras.Layer):
    """Self-attention and an MLP, each followed by a residual sum and a norm, as in BERT."""

    def __init__(self, width, heads, causal=False, **kwargs):
        super().__init__(**kwargs)
        self.width, self.causal, self.supports_masking = width, causal, True
        self.attention = layers.MultiHeadAttention(heads, width // heads, name="attention")
        self.mlp = keras.Sequential(
            [layers.Dense(4 * width, "gelu", name="up"), layers.Dense(width, name="down")],
            name="mlp",
        )
        self.norms = [layers.LayerNormalization(), layers.LayerNormalization()]

    def build(self, shape):
        self.attention.build(shape, shape)
        for layer in (self.mlp, *self.norms):
            layer.build((None, None, self.width))

    def call(self, x):
        x = self.norms[0](keras.ops.add(x, self.attention(x, x, use_causal_mask=self.causal)))
        return self.norms[1](x + self.mlp(x))


def _stack(x, depth, heads, causal=False):
    for number in range(depth):
        x = TransformerLayer(x.shape[-1], heads, causal, name=f"layer_{number}")(x)
    return x


def encoder(width=768, depth=2, heads=12):
    inputs = keras.Input((None, width))
    return keras.Model(inputs, _stack(inputs, depth, heads))


def decoder(width=768, depth=2, heads=12, vocabulary=4096):
    """A language model with a causal mask, in which token 0 is padding."""
    tokens = keras.Input((None,), dtype="int32")
    x = _stack(layers.Embedding(vocabulary, width, mask_zero=True)(tokens), depth, heads, True)
    return keras.Model(tokens, layers.Dense(vocabulary, name="head")(x))


def vit(width=384, depth=2, heads=6, size=224, patch=16):
    images = keras.Input((size, size, 3))
    x = layers.Reshape((-1, width))(layers.Conv2D(width, patch, patch, name="patches")(images))
    x = layers.GlobalAveragePooling1D()(_stack(x, depth, heads))
    return keras.Model(images, layers.Dense(10, name="head")(x))


def mobilenet(alpha=1.0, size=224):
    return keras.applications.MobileNet(
        (size, size, 3), alpha, weights=None, classifier_activation=None
    )
