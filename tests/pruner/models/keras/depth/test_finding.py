import keras
import pytest
from keras import layers

from pruner import PrunerError
from pruner.models.keras.model import KerasModel
from tests.pruner.models.keras.depth import networks


def found(model):
    return {layer.name: layer.obstacle for layer in KerasModel(model).residual_layers()}


def model_of(function, shape=(5, 8)):
    inputs = keras.Input(shape)
    return keras.Model(inputs, function(layers.Dense(8, name="first")(inputs)))


def block(x, name):
    return x + layers.Dense(8, name=name)(x)


def test_a_block_with_a_projection_is_listed_with_its_obstacle():
    assert found(networks.resnet()) == {
        "block1": "its skip connection is not the identity",
        "block2": None,
        "block3": None,
    }


def test_the_blocks_within_a_long_skip_are_the_layers():
    assert list(found(model_of(lambda x: x + block(block(x, "a"), "b")))) == ["a", "b"]


def test_a_decoder_layer_has_two_attention_blocks_and_takes_what_only_feeds_it():
    inputs, memory = keras.Input((5, 8)), keras.Input((3, 8), name="memory")
    x = inputs + layers.MultiHeadAttention(2, 4, name="decoder_self")(inputs, inputs)
    projected = layers.Dense(8, name="projection")(memory)
    x = x + layers.MultiHeadAttention(2, 4, name="decoder_cross")(x, projected)
    model = keras.Model([inputs, memory], block(x, "decoder_mlp"))
    [layer] = KerasModel(model).residual_layers()
    assert (layer.name, layer.obstacle) == ("decoder", "nothing else reads the input 'memory'")
    assert "projection/kernel" in layer.tensors


def used_outside(x):
    hidden = layers.Dense(8, name="a")(x)
    return [x + hidden, layers.ReLU()(hidden)]


def shared(x):
    layer = layers.Dense(8, name="a")
    return layer(x + layer(x))


@pytest.mark.parametrize(
    ("function", "obstacle"),
    [
        (used_outside, "a result of 'a' is also used outside it"),
        (shared, "it shares a/kernel with another part of the model"),
        (lambda x: block(layers.Dense(1)(x), "a"), "it changes the shape"),
    ],
)
def test_a_layer_with_an_obstacle_is_refused(function, obstacle):
    model = KerasModel(model_of(function))
    for edit in model.without_layers, model.skipping:
        with pytest.raises(PrunerError, match=f"a cannot be dropped: {obstacle}"):
            edit(["a"])


class Computes(keras.Layer):
    def __init__(self, function):
        super().__init__(name="custom")
        self.function, self.a, self.b = function, layers.Dense(8), layers.Dense(8)

    def call(self, x):
        return self.function(x, self.a, self.b)


@pytest.mark.parametrize(
    ("function", "names"),
    [
        (lambda x, a, b: keras.ops.relu(x + b(a(x))), ["custom"]),
        (lambda x, a, b: b(a(x)), []),
        (lambda x, a, b: a(x) + b(x), []),
        (lambda x, a, b: x * keras.ops.sigmoid(b(a(x))), []),
        (lambda x, a, b: x + b(a(keras.ops.ones(keras.ops.shape(x)))), []),
    ],
    ids=["residual", "plain", "projection", "gate", "positions"],
)
def test_a_custom_layer_counts_only_if_it_has_an_identity_skip(function, names):
    assert list(found(model_of(Computes(function)))) == names


def test_names_stay_when_a_layer_that_made_them_ambiguous_goes():
    def two(x, n):
        return x + layers.Dense(8, name=f"mlp_down_{n}")(layers.Dense(4, name=f"mlp_up_{n}")(x))

    model = KerasModel(model_of(lambda x: two(two(x, 0), 1)))
    assert [layer.name for layer in model.residual_layers()] == ["mlp_up_0", "mlp_up_1"]
    assert model.without_layers(["mlp_up_0"]).residual_layers() == model.residual_layers()[1:]


def test_an_unknown_name_is_refused():
    with pytest.raises(PrunerError, match="no residual layer 'first'"):
        KerasModel(model_of(lambda x: block(x, "a"))).without_layers(["first"])
