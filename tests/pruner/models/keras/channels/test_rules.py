"""Each kind of layer: which groups it leaves free, and that cutting them is right."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, ops

from pruner.models.keras.channels import find_groups
from pruner.models.keras.channels.rules import RULES
from tests.pruner.models.keras.channels import oracle
from tests.pruner.models.keras.channels.oracle import around, check_cut, free_widths, halved, keep

SHAPES = {1: (4, 3), 2: (4, 4, 3), 3: (2, 2, 2, 3)}
REDUCTIONS = ops.amax, ops.amin, ops.logsumexp, ops.min, ops.prod, ops.std, ops.sum, ops.var


def chain(*steps):
    def apply(x):
        for step in steps:
            x = step(x)
        return x

    return apply


def dense(x, units=8):
    return layers.Dense(units)(x)


def squeeze_and_excite(x):
    squeezed = layers.Dense(3, activation="relu")(layers.GlobalAveragePooling2D()(x))
    return layers.Multiply()([x, layers.Dense(8, activation="sigmoid")(squeezed)])


def with_rank(rank, function):
    return around(function, SHAPES[rank])


def frames(layer):
    return chain(layers.TimeDistributed(layer), layers.TimeDistributed(layers.Flatten()))


FREE = {
    "LSTM": (1, lambda: layers.LSTM(3), [8]),
    "GRU with its state": (1, lambda: lambda x: layers.GRU(3, return_state=True)(x)[1], [8]),
    "RNN": (1, lambda: layers.RNN(layers.SimpleRNNCell(3, use_bias=False)), [8]),
    "ConvLSTM": (2, lambda: layers.ConvLSTM1D(3, 2), [8]),
    "Bidirectional": (1, lambda: layers.Bidirectional(layers.GRU(3), "sum"), [8]),
    "TimeDistributed": (1, lambda: layers.TimeDistributed(layers.Dense(6)), [8, 6]),
    "TimeDistributed convolution": (2, lambda: frames(layers.Conv1D(6, 2)), [8, 6]),
    "TimeDistributed model": (
        1,
        lambda: frames(keras.Sequential([keras.Input((8,)), layers.Dense(6), layers.PReLU()])),
        [8, 6],
    ),
    "Dense": (1, lambda: layers.Dense(6, activation="gelu"), [8, 6]),
    "Dense without bias": (2, lambda: layers.Dense(6, use_bias=False), [8, 6]),
    "EinsumDense": (1, lambda: layers.EinsumDense("abc,cd->abd", (None, 6), "relu", "d"), [8, 6]),
    "EinsumDense, elided": (2, lambda: layers.EinsumDense("...c,dc->...d", 6, None, "d"), [8, 6]),
    "EinsumDense, elided last": (
        1,
        lambda: chain(
            layers.EinsumDense("ab...,bd->ad...", 6, bias_axes="d"),
            layers.EinsumDense("ab...,bd->ad...", 2),
        ),
        [8, 6],
    ),
    "EinsumDense, two axes": (
        1,
        lambda: chain(
            layers.EinsumDense("abc,cde->abde", (4, 3, 5), bias_axes="d"),
            layers.EinsumDense("abde,def->abf", (4, 6), bias_axes="bf"),
        ),
        [8, 3, 5, 6],
    ),
    "EinsumDense, per channel": (1, lambda: layers.EinsumDense("abc,c->abc", (4, 8)), [8]),
    "Conv1D": (1, lambda: layers.Conv1D(6, 3, padding="causal"), [8, 6]),
    "Conv2D": (2, lambda: layers.Conv2D(6, 3, 2, "same"), [8, 6]),
    "Conv3D": (3, lambda: layers.Conv3D(6, 2), [8, 6]),
    "grouped": (2, lambda: layers.Conv2D(6, 3, groups=2), [4, 3]),
    "a group per channel": (2, lambda: layers.Conv2D(16, 3, groups=8), [8]),
    "Conv1DTranspose": (1, lambda: layers.Conv1DTranspose(6, 3, 2), [8, 6]),
    "Conv2DTranspose": (2, lambda: layers.Conv2DTranspose(8, 3, 2, "same"), [8, 8]),
    "Conv3DTranspose": (3, lambda: layers.Conv3DTranspose(6, 2), [8, 6]),
    "DepthwiseConv1D": (1, lambda: layers.DepthwiseConv1D(3), [8]),
    "DepthwiseConv2D": (2, lambda: layers.DepthwiseConv2D(3, depth_multiplier=3), [8]),
    "SeparableConv1D": (1, lambda: layers.SeparableConv1D(6, 3), [8, 6]),
    "SeparableConv2D": (2, lambda: layers.SeparableConv2D(6, 3, depth_multiplier=2), [8, 6]),
    "attention": (1, lambda: lambda x: layers.MultiHeadAttention(4, 3, 5)(x, x), [8, 4]),
    "attention over two axes": (2, lambda: lambda x: layers.MultiHeadAttention(4, 3)(x, x), [8, 4]),
    "cross attention": (
        1,
        lambda: (
            lambda x: layers.MultiHeadAttention(4, 3, output_shape=(7,), use_bias=False)(
                x, value=dense(x, 6), key=dense(dense(x, 2), 5), use_causal_mask=True
            )
        ),
        [8, 2, 6, 5, 4, 7],
    ),
    "grouped queries": (1, lambda: lambda x: layers.GroupQueryAttention(2, 6, 3)(x, x), [8, 3]),
    "grouped queries of other values": (
        1,
        lambda: lambda x: layers.GroupQueryAttention(2, 4, 2)(x, dense(x), dense(x, 5)),
        [8, 5, 2],
    ),
    "BatchNormalization": (2, layers.BatchNormalization, [8]),
    "bare BatchNormalization": (2, lambda: layers.BatchNormalization(scale=False), [8]),
    "GroupNormalization": (2, lambda: layers.GroupNormalization(4), [4]),
    "GroupNormalization, axis 3": (2, lambda: layers.GroupNormalization(4, axis=3), [4]),
    "instance norm": (2, lambda: layers.GroupNormalization(-1), [8]),
    "LayerNormalization of positions": (1, lambda: layers.LayerNormalization(axis=1), [8]),
    "Softmax of positions": (1, lambda: layers.Softmax(axis=1), [8]),
    "PReLU": (2, layers.PReLU, [8]),
    "PReLU per channel": (2, lambda: layers.PReLU(shared_axes=[1, 2]), [8]),
    "PReLU per position": (2, lambda: layers.PReLU(shared_axes=[3]), [8]),
    "activations": (
        1,
        lambda: chain(
            layers.ELU(), layers.LeakyReLU(), layers.Activation("swish"), layers.ReLU(6), ops.tanh
        ),
        [8],
    ),
    "noise": (2, lambda: chain(layers.SpatialDropout2D(0.5), layers.GaussianNoise(1.0)), [8]),
    "Rescaling": (2, lambda: layers.Rescaling(2.0, 1.0), [8]),
    "1-D resampling": (
        1,
        lambda: chain(
            layers.ZeroPadding1D(),
            layers.UpSampling1D(),
            layers.Cropping1D(),
            layers.MaxPooling1D(),
            layers.GlobalAveragePooling1D(),
            layers.RepeatVector(2),
        ),
        [8],
    ),
    "2-D resampling": (
        2,
        lambda: chain(
            layers.ZeroPadding2D(),
            layers.UpSampling2D(interpolation="bilinear"),
            layers.Cropping2D(1),
            layers.AveragePooling2D(2),
            layers.Resizing(6, 6),
            layers.CenterCrop(4, 4),
            layers.AdaptiveAveragePooling2D(2),
            layers.GlobalMaxPooling2D(keepdims=True),
        ),
        [8],
    ),
    "3-D resampling": (
        3,
        lambda: chain(
            layers.ZeroPadding3D(),
            layers.UpSampling3D(),
            layers.Cropping3D(),
            layers.MaxPooling3D(),
            layers.GlobalAveragePooling3D(),
        ),
        [8],
    ),
    "Flatten": (2, layers.Flatten, [8]),
    "Reshape of positions": (2, lambda: layers.Reshape((-1, 8)), [8]),
    "Reshape into channels": (2, lambda: layers.Reshape((4, 32)), [8]),
    "Reshape out of channels": (2, lambda: layers.Reshape((8, 8, 2)), [2]),
    "Reshape with ones": (1, lambda: layers.Reshape((1, 4, 1, 8)), [8]),
    "Permute": (
        1,
        lambda: chain(layers.Permute((2, 1)), dense, dense, layers.Permute((2, 1))),
        [8, 8],
    ),
    "Concatenate": (2, lambda: lambda x: layers.Concatenate()([dense(x, 6), x, x]), [8, 6]),
    "Concatenate positions": (2, lambda: lambda x: layers.Concatenate(1)([dense(x), x]), [8]),
    "sum of concatenations": (
        1,
        lambda: lambda x: ops.concatenate([dense(x, 3), dense(dense(x, 2), 5)], -1) + x,
        [3, 5, 2],
    ),
    "merges": (
        2,
        lambda: lambda x: layers.Maximum()([layers.Subtract()([x, dense(x)]), dense(x)]),
        [8],
    ),
    "squeeze and excite": (2, lambda: squeeze_and_excite, [8, 3]),
    "spatial gate": (2, lambda: lambda x: x * ops.sigmoid(dense(x, 1)), [8, 1]),
    "arithmetic": (1, lambda: lambda x: 1 - ops.clip(x, -1, 1) / (ops.square(dense(x)) + 2), [8]),
    "where": (1, lambda: lambda x: ops.where(x > 0, dense(x), 0.5), [8]),
    "constant per position": (1, lambda: lambda x: x * np.arange(4.0)[:, None], [8]),
    "reductions": (2, lambda: lambda x: ops.max(x - ops.mean(x, (1, 2), True), 1), [8]),
    "other reductions": (
        1,
        lambda: lambda x: sum(f(x, 1) for f in REDUCTIONS),
        [8],
    ),
    "ops on axes": (
        2,
        lambda: chain(
            lambda x: ops.transpose(x, (0, 3, 1, 2)),
            lambda x: ops.expand_dims(x, (1, -1)),
            lambda x: ops.squeeze(x, (1, 5)),
            lambda x: ops.swapaxes(x, 1, -1),
            lambda x: ops.reshape(x, (-1, 16, 8)),
        ),
        [8],
    ),
    "ops on positions": (
        2,
        lambda: chain(
            lambda x: ops.pad(x, ((0, 0), (1, 0), (0, 1), (0, 0))),
            lambda x: ops.repeat(x, 2, axis=1),
            lambda x: ops.image.resize(x, (6, 6)),
            lambda x: ops.max_pool(x, 2) + ops.average_pool(x, 2),
            lambda x: ops.split(x, [1], axis=1)[1],
            lambda x: x[:, 0, None, 1:],
            lambda x: x[..., ::2, :],
        ),
        [8],
    ),
    "stack": (1, lambda: lambda x: ops.stack([x, dense(x)], axis=1), [8]),
    "split in halves": (1, lambda: lambda x: ops.multiply(*ops.split(x, 2, axis=-1)), [4]),
}


@pytest.mark.slow
@pytest.mark.parametrize("case", FREE)
def test_channels_pass_through(case):
    rank, make, widths = FREE[case]
    model = with_rank(rank, make())
    groups, small = halved(model)
    assert sorted(free_widths(groups)) == sorted(widths)
    assert small.count_params() < model.count_params()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "widths"),
    [
        (lambda **kw: layers.Conv2D(10, 3, **kw), [8, 10]),
        (lambda **kw: layers.SeparableConv2D(10, 3, **kw), [8, 10]),
        (lambda **kw: layers.DepthwiseConv2D(2, **kw), [8]),
        (lambda **kw: layers.MaxPooling2D(**kw), [8]),
        (lambda **kw: layers.UpSampling2D(**kw), [8]),
        (lambda **kw: layers.Resizing(3, 3, **kw), [8]),
        (lambda **kw: layers.BatchNormalization(axis=1), [8]),
        (lambda **kw: layers.GroupNormalization(4, axis=1), [4]),
        (lambda **kw: layers.GroupNormalization(4, axis=-3), [4]),
    ],
)
def test_channels_first(make, widths):
    first = {"data_format": "channels_first"}
    steps = chain(layers.Permute((3, 1, 2)), make(**first), layers.Flatten(**first))
    assert free_widths(halved(around(steps))[0]) == widths


def test_a_transposed_convolution_with_channels_first(monkeypatch):
    # On a CPU without oneDNN, TensorFlow runs this layer only under XLA.
    run = oracle.run
    monkeypatch.setattr(
        oracle, "run", lambda model, x: run(tf.function(model, jit_compile=True), x)
    )
    test_channels_first(lambda **kw: layers.Conv2DTranspose(10, 3, **kw), [8, 10])


def test_flatten_of_channels_that_come_first():
    assert free_widths(halved(around(chain(layers.Permute((3, 1, 2)), layers.Flatten())))[0]) == [8]


def quantised(x):
    layer = layers.Dense(8)
    layer.build(x.shape)
    layer.quantize("int8")
    return layer(x)


def attention_with_lora(x):
    layer = layers.MultiHeadAttention(2, 4)
    layer.build(x.shape, x.shape)
    layer.query_dense.enable_lora(2)
    return layer(x, x)


def flipped(x):
    return ops.flip(x, -1)


class Doubled(layers.Dense):
    def call(self, x):
        return 2 * super().call(x)


WHOLE = {
    "LayerNormalization": (layers.LayerNormalization, "normalises over it"),
    "RMSNormalization": (layers.RMSNormalization, "normalises over it"),
    "UnitNormalization": (layers.UnitNormalization, "normalises over it"),
    "one norm group": (lambda: layers.GroupNormalization(1), "normalises over it"),
    "Softmax": (layers.Softmax, "normalises over it"),
    "softmax activation": (lambda: layers.Activation("softmax"), "normalises over it"),
    "ops.softmax": (lambda: ops.softmax, "normalises over it"),
    "ops.normalize": (lambda: ops.normalize, "normalises over it"),
    "glu": (lambda: ops.glu, "(ops.Glu)"),
    "own activation": (lambda: layers.Activation(flipped), "may mix channels"),
    "mean": (lambda: lambda x: x - ops.mean(x, -1, keepdims=True), "reduces over it"),
    "constant": (lambda: lambda x: x * np.arange(8.0), "constant of the same width"),
    "Rescaling": (lambda: layers.Rescaling(list(range(8))), "may differ between channels"),
    "slice": (lambda: lambda x: x[..., :4], "slices it at fixed indices"),
    "reversal": (lambda: lambda x: x[..., ::-1], "slices it at fixed indices"),
    "split": (lambda: lambda x: ops.split(x, [3], axis=-1)[0], "splits it at fixed indices"),
    "pad": (lambda: lambda x: ops.pad(x, ((0, 0), (0, 0), (1, 1))), "pads it"),
    "pooling": (lambda: layers.MaxPooling1D(data_format="channels_first"), "as positions"),
    "op with no rule": (lambda: lambda x: ops.cumsum(x, -1), "(ops.Cumsum)"),
    "stacked cells": (lambda: layers.RNN([layers.GRUCell(3)]), "has a StackedRNNCells"),
    "initial state": (lambda: lambda x: layers.GRU(8)(x, initial_state=x[:, 0]), "initial state"),
    "wrapped subclass": (lambda: layers.TimeDistributed(Doubled(8)), "is a custom Doubled"),
    "Lambda": (lambda: layers.Lambda(lambda x: ops.flip(x, -1)), "(Lambda)"),
    "subclass": (lambda: Doubled(8), "is a custom Doubled"),
    "LoRA": (lambda: layers.Dense(8, lora_rank=2), "has LoRA weights"),
    "LoRA in attention": (lambda: attention_with_lora, "has LoRA weights"),
    "quantised": (lambda: quantised, "is quantised"),
}


@pytest.mark.slow
@pytest.mark.parametrize("case", WHOLE)
def test_channels_stay_whole_and_the_rest_is_cut(case):
    make, reason = WHOLE[case]
    groups, small = halved(with_rank(1, chain(make(), layers.Dense(6, name="free"))))
    assert groups[0].name == "first"
    assert reason in groups[0].obstacle
    assert small.get_layer("free").units == 3


def test_heads_stay_whole_if_their_scores_are_returned():
    def attend(x):
        _, scores = layers.MultiHeadAttention(4, 3)(x, x, return_attention_scores=True)
        return layers.Flatten()(scores)

    groups, _ = halved(with_rank(1, attend))
    assert "scores" in groups[1].obstacle


@pytest.mark.parametrize(
    ("mask", "widths"), [((4, 4), [8, 3]), ((1, 4, 4), [8, 3]), ((3, 4, 4), [8])]
)
def test_heads_stay_whole_only_if_each_has_its_own_mask(mask, widths):
    inputs = [keras.Input((4, 3)), keras.Input(mask)]
    x = dense(inputs[0])
    x = layers.MultiHeadAttention(3, 2)(x, x, attention_mask=inputs[1] > 0)
    assert free_widths(halved(keras.Model(inputs, dense(x)))[0]) == widths


def test_embeddings_with_padding_and_any_length():
    tokens = keras.Input((None,), dtype="int32")
    x = layers.Embedding(5, 8, mask_zero=True)(tokens)
    x = layers.Add()([x, layers.MultiHeadAttention(4, 2)(x, x)])
    model = keras.Model(tokens, dense(layers.GlobalAveragePooling1D()(x)))
    assert free_widths(halved(model)[0]) == [8, 4]


def test_unknown_sizes_can_be_merged_with_each_other_but_not_with_channels():
    assert free_widths(halved(around(layers.Reshape((-1, 8)), (None, None, 3)))[0]) == [8]
    inputs = keras.Input((None, 3))
    groups, _ = halved(keras.Model(inputs, ops.sum(layers.Flatten()(dense(inputs)), -1)))
    assert "unknown size" in groups[0].obstacle


def test_squeeze_without_an_axis_cannot_drop_a_last_channel():
    inputs = keras.Input((1, 3), batch_size=2)
    assert free_widths(find_groups(keras.Model(inputs, dense(ops.squeeze(dense(inputs)))))) == []


def test_the_noise_of_dropout_gets_narrower():
    _, small = halved(with_rank(1, layers.Dropout(0.5, (None, 1, 8), name="dropout")))
    assert small.get_layer("dropout").noise_shape == (None, 1, 4)
    assert small(np.ones((2, 4, 3)), training=True).shape == (2, 4, 2)


@pytest.mark.parametrize("case", ["a group per channel", "grouped queries", "squeeze and excite"])
def test_a_single_unit_may_be_left(case):
    rank, make, _ = FREE[case]
    model, rng = with_rank(rank, make()), np.random.default_rng(0)
    small = check_cut(model, keep(find_groups(model), rng, lambda width: 1), rng)
    assert small.get_layer("first").units == 1


def test_a_weight_that_a_rule_leaves_out_keeps_the_layer_whole(monkeypatch):
    monkeypatch.setitem(RULES, "PReLU", lambda call: call.input)
    assert "alpha, whose role is not known" in find_groups(around(layers.PReLU()))[0].obstacle
