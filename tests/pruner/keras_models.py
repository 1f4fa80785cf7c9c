"""Small Keras models that between them hold every kind of weight, and checks on their files."""

import keras
import numpy as np
from keras import layers

from pruner import Recipe
from pruner.formats import open_checkpoint
from pruner.models.keras.weights import model_weights

RECIPE = Recipe(sparsity=0.5, block=(2, 2))
FEATURES = np.random.default_rng(0).normal(size=(4, 6, 8)).astype("float32")


@keras.saving.register_keras_serializable("tests")
class Affine(keras.Layer):
    def build(self, shape):
        self.w = self.add_weight(shape=(shape[-1], 8), name="w")
        self.b = self.add_weight(shape=(8,), name="b")

    def call(self, x):
        return x @ self.w + self.b


@keras.saving.register_keras_serializable("tests")
class Upsample(layers.Conv1DTranspose):
    pass


@keras.saving.register_keras_serializable("tests")
class Subclassed(keras.Model):
    """Holds layers as attributes, whose classes no file records, and in a list."""

    def __init__(self, **options):
        super().__init__(**options)
        self.a = layers.Conv1D(6, 3, padding="same", name="conv")
        self.b = layers.BatchNormalization(name="norm")
        self.c = layers.MultiHeadAttention(2, 4, name="attend")
        self.blocks = [layers.Dense(8, name="same"), layers.Dense(4, name="same")]

    def call(self, x):
        x = self.b(self.a(x))
        return self.blocks[1](self.blocks[0](self.c(x, x)))


def network(dtype=None):
    """Quick to run, with a rank-2 bias, a transposed kernel and a nested model."""
    x = inputs = keras.Input((6, 8))
    x = layers.MultiHeadAttention(2, 4, name="attention", dtype=dtype)(x, x)
    x = layers.Conv1DTranspose(6, 2, name="up", dtype=dtype)(x)
    x = layers.BatchNormalization(name="norm", dtype=dtype)(x)
    head = [layers.Dense(n, name=name, dtype=dtype) for n, name in ((6, "hidden"), (4, "out"))]
    return _randomised(keras.Model(inputs, keras.Sequential(head, name="head")(x)))


def stack(dtype=None):
    dense = [layers.Dense(8, name=name, dtype=dtype) for name in ("first", "second", "third")]
    return _randomised(keras.Sequential([keras.Input((6, 8)), *dense], name="top"))


def zoo():
    tokens, image, volume = (keras.Input(shape) for shape in ((6,), (6, 6, 4), (4, 4, 4, 2)))
    x = layers.Embedding(20, 8, name="words")(tokens)
    shared = layers.Dense(8, name="shared")
    inner = keras.Input((6, 8))
    sequence_layers = [
        layers.EinsumDense("abc,dc->abd", (None, 4), bias_axes="d", name="reversed"),
        layers.Conv1D(4, 3, name="conv1d"),
        Upsample(4, 3, name="upsample"),
        layers.SimpleRNN(4, name="simple"),
        layers.Bidirectional(layers.GRU(4, name="gru"), name="both"),
        layers.RNN([layers.LSTMCell(4, name="low"), layers.LSTMCell(4, name="high")], name="deep"),
        layers.TimeDistributed(layers.Dense(4, name="step"), name="each"),
        layers.LayerNormalization(name="layer_norm"),
        layers.RMSNormalization(name="rms"),
        layers.PReLU(name="prelu"),
        Affine(name="affine"),
        keras.Model(inner, layers.Dense(2, name="tail")(shared(inner)), name="nested"),
        shared,
    ]
    image_layers = [
        layers.Conv2D(8, 3, groups=2, name="grouped"),
        layers.Conv2DTranspose(8, 3, name="transposed"),
        layers.DepthwiseConv2D(3, depth_multiplier=2, name="depthwise"),
        layers.SeparableConv2D(8, 3, name="separable"),
        layers.BatchNormalization(scale=False, name="batch_norm"),
        layers.ConvLSTM1D(2, 3, name="conv_lstm"),
    ]
    outputs = [
        layers.MultiHeadAttention(2, 4, name="attention")(x, x),
        layers.GroupQueryAttention(4, 4, 2, use_bias=False, name="grouped_attention")(x, x),
        layers.Conv3D(4, 2, use_bias=False, name="conv3d")(volume),
        *(layer(x) for layer in sequence_layers),
        *(layer(image) for layer in image_layers),
    ]
    return _randomised(keras.Model([tokens, image, volume], outputs))


def subclassed():
    model = Subclassed()
    model(FEATURES)
    return _randomised(model)


def _randomised(model):
    random = np.random.default_rng(1)
    for variable in model.weights:
        low = 0.1 if "variance" in variable.name else -1
        variable.assign(random.uniform(low, 1, variable.shape))
    return model


def trained_with_averages(model, optimizer=None):
    """Stop in mid-training, when each average differs from its weight."""
    model.compile(optimizer or keras.optimizers.Adam(0.02, use_ema=True, name="adam"), "mse")
    random = np.random.default_rng(2)
    for _ in range(3):
        gradients = [random.normal(size=v.shape).astype(v.dtype) for v in model.trainable_weights]
        model.optimizer.apply(gradients, model.trainable_weights)
    return model


def live_roles(model):
    return {w.info.name: (w.info.role, w.info.layout) for w in model_weights(model)}


def stored_roles(path):
    with open_checkpoint(path) as checkpoint:
        return {info.name: (info.role, info.layout) for info in checkpoint.tensors}


def assert_same_values(actual, expected):
    for first, second in zip(actual, expected, strict=True):
        assert first.numpy().tobytes() == second.numpy().tobytes(), second


def assert_same_model(loaded, pruned):
    assert_same_values(loaded.weights, pruned.weights)
    np.testing.assert_array_equal(loaded(FEATURES), pruned(FEATURES))
