"""Any choice of units, in any graph of the layers that are understood, is a right cut."""

import keras
import numpy as np
import pytest
from keras import layers, ops

from pruner.models.keras.channels import find_groups
from tests.pruner.models.keras.channels.oracle import check_cut, keep, randomize

pytestmark = pytest.mark.slow


class RandomGraph:
    """Each step takes a (batch, 4, channels) tensor to another, and may use earlier ones."""

    def __init__(self, rng):
        self.rng = rng
        self.inputs = keras.Input((4, 4))
        self.tensors = [self.inputs, layers.Dense(8)(self.inputs)]
        self.shareable = {}

    def model(self, steps):
        for _ in range(steps):
            self.tensors.append(self.pick(*self.steps())(self.pick(*self.tensors[-2:])))
        ends = [layers.Flatten()(x) for x in self.tensors[2:]]
        return keras.Model(self.inputs, layers.Dense(3)(layers.Concatenate()(ends)))

    def pick(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def steps(self):
        width, same = self.pick(2, 4, 6, 8), {"padding": "same"}
        return [
            lambda x: layers.Dense(width, activation=self.pick("relu", "tanh", "softmax"))(x),
            lambda x: layers.EinsumDense("abc,cd->abd", (4, width), bias_axes="d")(x),
            lambda x: layers.Conv1D(width, 3, groups=self.pick(1, 2), **same)(x),
            lambda x: layers.MaxPooling1D()(layers.Conv1DTranspose(width, 3, 2, **same)(x)),
            lambda x: layers.DepthwiseConv1D(3, depth_multiplier=self.pick(1, 2), **same)(x),
            lambda x: layers.SeparableConv1D(width, 3, depth_multiplier=2, **same)(x),
            lambda x: layers.MultiHeadAttention(3, 2)(x, self.pick(*self.tensors)),
            lambda x: layers.GroupQueryAttention(2, 4, 2)(x, layers.Dense(x.shape[-1])(x)),
            lambda x: self.pick(layers.BatchNormalization, layers.PReLU, layers.ELU)()(x),
            lambda x: layers.GroupNormalization(self.pick(-1, 2))(x),
            lambda x: self.pick(layers.LayerNormalization(), lambda x: x[..., ::-1])(x),
            lambda x: layers.Reshape(x.shape[1:])(layers.Reshape((2, -1))(x)),
            lambda x: layers.Permute((2, 1))(layers.Dense(4)(layers.Permute((2, 1))(x))),
            lambda x: ops.concatenate(ops.split(x, 2, axis=-1)[::-1], axis=-1),
            *[self.concatenated, self.merged, self.shared] * 2,
            self.gated,
            self.nested,
        ]

    def concatenated(self, x):
        return layers.Concatenate()([x, self.pick(*self.tensors)])

    def merged(self, x):
        alike = [y for y in self.tensors if y.shape == x.shape and y is not x]
        other = self.pick(*alike, layers.Dense(x.shape[-1])(self.pick(*self.tensors)))
        return self.pick(layers.Add, layers.Maximum, layers.Average)()([x, other])

    def shared(self, x):
        return self.shareable.setdefault(x.shape[-1], layers.Dense(self.pick(4, 8)))(x)

    def gated(self, x):
        squeezed = layers.Dense(3, activation="tanh")(layers.GlobalAveragePooling1D()(x))
        return layers.Multiply()([x, layers.Dense(x.shape[-1], activation="sigmoid")(squeezed)])

    def nested(self, x):
        inputs = keras.Input(x.shape[1:])
        inner = keras.Sequential([layers.Dense(4), layers.Dense(x.shape[-1])])
        return keras.Model(inputs, inputs + inner(inputs))(x)


@pytest.mark.parametrize("seed", range(12))
def test_the_cut_model_gives_the_outputs_of_the_silenced_one(seed):
    rng = np.random.default_rng(seed)
    model = randomize(RandomGraph(rng).model(steps=8), rng)
    kept = keep(find_groups(model), rng, lambda width: rng.integers(1, max(width, 2)))
    small = check_cut(model, kept, rng)
    anything_goes = not all(units.all() for units in kept.values())
    assert (small.count_params() < model.count_params()) == anything_goes
