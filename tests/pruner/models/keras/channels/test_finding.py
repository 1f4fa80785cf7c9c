"""Groups across a whole graph: their cuts, names, shared layers, nested models."""

import keras
import numpy as np
import pytest
from keras import layers, ops

from pruner.errors import PrunerError
from pruner.models.keras.channels import find_groups
from tests.pruner.models.keras.channels.oracle import around, free_widths, halved


def test_a_group_lists_its_cuts():
    model = keras.Sequential(
        [
            keras.Input((3, 3, 1)),
            layers.Conv2D(2, 2, name="conv"),
            layers.BatchNormalization(center=False, scale=False, name="norm"),
            layers.DepthwiseConv2D(1, use_bias=False, name="depthwise"),
            layers.Flatten(),
            layers.Dense(5, name="head"),
        ]
    )
    conv, head = find_groups(model)
    assert str(conv).splitlines() == [
        "conv (2 units)",
        "  conv/kernel, axis 3: produces",
        "  conv/bias, axis 0: carries",
        "  norm/moving_mean, axis 0: carries",
        "  norm/moving_variance, axis 0: carries",
        "  depthwise/kernel, axis 2: carries",
        "  head/kernel, axis 0: reads",
    ]
    assert conv.cuts[-1].owners.tolist() == [0, 1] * 4
    assert head.obstacle == "it is an output of the model"


def test_inputs_stay_whole_beside_channels_that_are_cut():
    inputs = keras.Input((3,))
    both = layers.Concatenate()([inputs, layers.Dense(4, name="beside")(inputs)])
    summed = layers.Dense(7, name="summed")(both) + both
    groups, small = halved(keras.Model(inputs, layers.Dense(2, name="head")(summed)))
    assert [(g.name, g.width, g.obstacle) for g in groups[:2]] == [
        ("beside", 4, None),
        ("summed", 3, "it is tied to an input of the model"),
    ]
    assert groups[0].cuts[-1].owners.tolist() == [-1, -1, -1, 0, 1, 2, 3]
    assert small.get_layer("summed").units == 5


def test_groups_that_one_layer_begins_have_different_names():
    model = around(lambda x: x + ops.concatenate([layers.Dense(n)(x) for n in (3, 5)], -1))
    assert [group.name for group in find_groups(model)] == ["first", "first:2", "last"]


def test_what_is_added_to_the_output_of_an_unknown_layer_stays_whole():
    inputs = keras.Input((4, 3))
    x = layers.Dense(5)(inputs) + layers.LSTM(5, return_sequences=True, name="lstm")(inputs)
    assert "'lstm'" in find_groups(keras.Model(inputs, layers.Dense(2)(x)))[0].obstacle


@pytest.mark.parametrize(
    ("make", "widths"),
    [
        (lambda: layers.Dense(6), [8, 6]),
        (layers.BatchNormalization, [8]),
        (lambda: layers.Reshape((16, 8)), [8]),
        (lambda: keras.Sequential([layers.ReLU()]), [8]),
        (layers.ReLU, [8, 8]),
    ],
)
def test_a_shared_layer_ties_its_calls_if_it_knows_their_width(make, widths):
    shared = make()
    model = around(lambda x: ops.concatenate([shared(x), shared(layers.Dense(8)(x))], -1))
    assert free_widths(halved(model)[0]) == widths


def test_a_layer_that_is_applied_to_its_own_output():
    shared = layers.Dense(8, activation="tanh")
    assert free_widths(halved(around(lambda x: shared(shared(x))))[0]) == [8]


def test_a_shared_layer_that_also_reads_an_input():
    inputs, shared = keras.Input((4,)), layers.Dense(6)
    model = keras.Model(inputs, layers.Dense(2)(shared(inputs) * shared(layers.Dense(4)(inputs))))
    assert free_widths(halved(model)[0]) == [6]


def test_weights_that_an_op_uses_stay_whole():
    inputs, encoder = keras.Input((4,)), layers.Dense(4, name="encoder")
    x = layers.Dense(4)(encoder(inputs)) + ops.matmul(inputs, encoder.kernel)
    groups, _ = halved(keras.Model(inputs, x))
    assert "uses its weights directly" in groups[0].obstacle


def test_channels_pass_into_and_out_of_nested_models():
    inputs = {name: keras.Input((None, None, 8), name=name) for name in ("b", "a")}
    inner = keras.Sequential([layers.Conv2D(6, 1, name="conv"), layers.Conv2D(8, 1)], name="inner")
    block = keras.Model(inputs, [inner(inputs["a"]) + inputs["b"], -inputs["a"]], name="block")
    model = around(lambda x: ops.concatenate(block({"a": x, "b": layers.Dense(8)(x)}), -1))
    groups, small = halved(model)
    assert free_widths(groups) == [8, 8, 6]
    assert groups[2].name == "block/inner/conv"
    assert groups[2].cuts[0].tensor == "block/inner/conv/kernel"
    assert small.get_layer("block").input["a"].shape == (None, None, None, 4)


def test_arguments_may_be_named_in_any_order():
    model = around(lambda x: layers.Dropout(0.5)(training=False, inputs=x))
    assert free_widths(halved(model)[0]) == [8]


def test_a_sequential_model_that_was_built_by_a_call():
    model = keras.Sequential([layers.Dense(4), layers.Dense(2)])
    model(np.ones((1, 3)))
    assert free_widths(find_groups(model)) == [4]


class Subclassed(keras.Model):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.inner = layers.Dense(2)

    def call(self, x):
        return self.inner(x)


class Functional(keras.Model):
    def __init__(self):
        inputs = keras.Input((3,))
        super().__init__(inputs, layers.Dense(2)(layers.Dense(4)(inputs)))


class FunctionalWithCall(Functional):
    def call(self, x):
        return 2 * super().call(x)


def test_a_subclass_that_only_builds_a_graph_is_understood():
    assert free_widths(halved(Functional())[0]) == [4]


@pytest.mark.parametrize("make", [Subclassed, FunctionalWithCall])
def test_a_model_with_its_own_call_is_refused(make):
    model = make()
    model(np.ones((1, 3)))
    with pytest.raises(PrunerError, match=r"`call` method of its own.*keras\.Model\(inputs"):
        find_groups(model)


def test_a_nested_model_with_its_own_call_is_an_obstacle():
    groups, _ = halved(around(lambda x: layers.Dense(6)(Subclassed()(x))))
    assert "custom Subclassed" in groups[0].obstacle
    assert free_widths(groups) == [6]


def test_a_model_with_no_graph_is_refused():
    model = keras.Sequential([layers.Add(), layers.Dense(2)])
    with pytest.raises(PrunerError, match="not built"):
        find_groups(model)
    model([np.ones((1, 3)), np.ones((1, 3))])
    with pytest.raises(PrunerError, match=r"no graph.*keras\.Input"):
        find_groups(model)
