"""The cut model is an ordinary one, and like the original in all but its widths."""

import keras
import numpy as np
import pytest
from keras import layers, ops

from pruner.errors import PrunerError
from pruner.models.keras.channels import cut_model, find_groups
from pruner.models.keras.weights import model_weights
from tests.pruner.models.keras.channels.oracle import around, free_widths, halved, randomize


def test_names_structure_and_flags_are_kept():
    inputs = {"x": keras.Input((3,), name="x"), "y": keras.Input((3,), batch_size=3, name="y")}
    frozen = keras.Sequential([layers.Dense(4), layers.Dense(4)], name="frozen")
    x = frozen(inputs["x"]) + layers.Dense(4, dtype="mixed_float16", name="half")(inputs["y"])
    head = layers.Dense(2, name="head")
    model = keras.Model(inputs, {"a": head(x), "b": [-head(x)]}, name="model")
    frozen.trainable = False
    frozen.layers[1].trainable = True
    head.bias.trainable = False
    model.compile("sgd", "mse")

    def facts(model):
        return (
            model.name,
            model.output_names,
            keras.tree.map_structure(lambda x: (x.name, x.shape, x.dtype), model.input),
            keras.tree.map_structure(lambda x: (x.shape, x.dtype), model.output),
            [(x.name, type(x), x.trainable, x.dtype_policy.name) for x in model.layers],
            [(w.info.name, w.variable.trainable, w.layer.trainable) for w in model_weights(model)],
        )

    _, small = halved(model, tolerance=1e-2)
    assert facts(small) == facts(model)
    assert not small.compiled


def test_the_original_is_unchanged_and_shares_nothing():
    model = around(lambda x: ops.relu(x))
    config, weights = model.get_config(), model.get_weights()
    small = cut_model(model, {find_groups(model)[0]: np.arange(8) < 3}, {})
    small.compile("sgd", "mse")
    small.train_on_batch(np.ones((2, 4, 4, 3)), np.ones((2, 4, 4, 2)))

    assert not np.array_equal(small.get_weights()[0], weights[0][:, :3])
    assert not set(map(id, small.operations)) & set(map(id, model.operations))
    assert model.get_config() == config
    np.testing.assert_equal(model.get_weights(), weights)


def test_values_are_used_and_then_cut():
    model, kernel = around(layers.ReLU()), np.arange(16.0).reshape(8, 2)
    kept = {find_groups(model)[0]: np.arange(8) % 2 == 1}
    for units, expected in (kept, kernel[1::2]), ({}, kernel):
        small = cut_model(model, units, {"last/kernel": kernel})
        np.testing.assert_array_equal(small.get_layer("last").kernel.numpy(), expected)


def test_cuts_that_would_be_wrong_are_refused():
    model = around(layers.ReLU())
    first, last = find_groups(model)
    with pytest.raises(PrunerError, match="'first' must keep at least one unit"):
        cut_model(model, {first: np.zeros(8, bool)}, {})
    with pytest.raises(PrunerError, match="'last' must stay whole: it is an output"):
        cut_model(model, {last: np.array([True, False])}, {})
    with pytest.raises(PrunerError, match="no weight named 'lost/kernel'"):
        cut_model(model, {}, {"lost/kernel": np.ones((8, 2))})


def cube(x):
    return x**3


class Shrinkage(keras.regularizers.Regularizer):
    def __call__(self, x):
        return ops.sum(x * x)

    def get_config(self):
        return {}


class Block(layers.Layer):
    def __init__(self, activation=None, **kwargs):
        super().__init__(**kwargs)
        self.activation = keras.activations.get(activation)
        self.inner, self.norm = layers.Dense(5), layers.BatchNormalization()

    def build(self, shape):
        self.offset = self.add_weight(shape=shape[-1:])
        self.inner.build(shape)
        self.norm.build((*shape[:-1], 5))

    def call(self, x):
        return self.activation(self.norm(self.inner(x + self.offset)))

    def get_config(self):
        return super().get_config() | {"activation": keras.activations.serialize(self.activation)}


class Scaled(layers.Dense):
    def call(self, x):
        return 2 * super().call(x)


class Holder(layers.Layer):
    def __init__(self, inner, **kwargs):
        super().__init__(**kwargs)
        self.inner = inner

    def build(self, shape):
        if not self.inner.built:
            self.inner.build(shape)

    def call(self, x):
        return self.inner(x)

    def get_config(self):
        return super().get_config() | {"inner": self.inner}

    @classmethod
    def from_config(cls, config):
        return cls(keras.saving.deserialize_keras_object(config.pop("inner")), **config)


def adapted_normalization():
    layer = layers.Normalization()
    layer.adapt(np.random.default_rng(0).normal(size=(5, 4, 8)))
    return layer


@pytest.mark.slow
@pytest.mark.parametrize(
    "make",
    [
        lambda: Block(cube),
        lambda: Holder(Block()),
        lambda: layers.TimeDistributed(Scaled(4)),
        lambda: layers.Bidirectional(layers.LSTM(3)),
        lambda: layers.Dense(4, activation=cube, kernel_regularizer=Shrinkage()),
        lambda: layers.Lambda(lambda x, by: np.float32(by) * x, arguments={"by": 2}),
        adapted_normalization,
    ],
)
def test_what_is_not_understood_or_registered_is_copied(make):
    model = around(lambda x: layers.Dense(6)(make()(x)), (4, 3))
    groups, small = halved(model)
    assert free_widths(groups)[-1] == 6
    assert not set(map(id, small.weights)) & set(map(id, model.weights))
    assert [w.layer.name for w in model_weights(small)] == [
        w.layer.name for w in model_weights(model)
    ]


def test_an_adapted_vocabulary_is_copied():
    words = layers.TextVectorization(output_sequence_length=3)
    words.adapt(["one two two", "three"])
    steps = [words, layers.Embedding(6, 4), layers.Dense(2)]
    model = keras.Sequential([keras.Input((1,), dtype="string"), *steps])
    text = ops.convert_to_tensor([["three two one"]])
    np.testing.assert_array_equal(cut_model(model, {}, {})(text), model(text))


@pytest.mark.slow
def test_a_quantised_model_is_copied():
    attention = layers.MultiHeadAttention(2, 4)
    model = randomize(around(lambda x: attention(x, x), (4, 3)), np.random.default_rng(0))
    attention.query_dense.quantize("int8")
    model.get_layer("last").quantize("int8")
    x = np.random.default_rng(0).normal(size=(2, 4, 3))
    np.testing.assert_array_equal(cut_model(model, {}, {})(x), model(x))


def test_a_layer_that_has_no_config_is_named():
    class Table(layers.Layer):
        def __init__(self, table, **kwargs):
            super().__init__(**kwargs)
            self.table = table

        def call(self, x):
            return x * self.table

    with pytest.raises(PrunerError, match=r"'table' \(Table\) cannot be rebuilt.*get_config"):
        cut_model(around(Table(np.ones(8), name="table")), {}, {})


def test_a_layer_whose_copy_would_share_its_weights_is_refused():
    common = layers.Dense(2)

    class Borrower(Holder):
        @classmethod
        def from_config(cls, config):
            return cls(common)

    with pytest.raises(PrunerError, match=r"Borrower.*shares the old ones"):
        cut_model(around(Borrower(common)), {}, {})
