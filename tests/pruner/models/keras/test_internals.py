"""Fails if a private Keras name that reading a graph needs has moved."""

import keras
from keras import layers

from pruner.models.keras import _internals
from pruner.models.keras.channels.rules import RULES


def test_the_graph():
    inputs = keras.Input((2,), name="x")
    model = keras.Model(inputs, keras.activations.relu(-layers.Dense(2)(inputs)))
    assert _internals.graph_of(model) is model
    assert _internals.graph_of(model.layers[1]) is None
    assert _internals.input_layer_of(inputs) is model.layers[0]
    kinds = [_internals.built_in_name(node.operation) for node in _internals.nodes_of(model)]
    assert kinds == ["Dense", "ops.Negative", "ops.ReLU"]


def test_the_graph_of_a_sequential_model():
    model = keras.Sequential([keras.Input((2,)), layers.ReLU()])
    assert _internals.graph_of(model).layers[1:] == model.layers


def test_a_model_runs_its_graph_through_one_method():
    model = keras.Sequential([keras.Input((1,)), layers.ReLU()])
    vars(_internals.graph_of(model))[_internals.RUN_GRAPH] = lambda inputs, **_: inputs[0] - 1
    assert model(keras.ops.zeros((1, 1))).numpy().tolist() == [[-1]]


def test_layers_within():
    layer = layers.TimeDistributed(layers.Dense(2))
    assert _internals.layers_within(layer) == [layer, layer.layer]


def test_lambda_arguments():
    arguments = {"function": abs, "output_shape": (2,), "mask": None, "arguments": {"a": 1}}
    assert _internals.lambda_arguments(layers.Lambda(**arguments)) == arguments


def test_each_rule_is_for_a_class_that_keras_has():
    names, classes = set(), [keras.Operation]
    while classes:
        classes += (kind := classes.pop()).__subclasses__()
        names.add(_internals.built_in_name(object.__new__(kind)))
    assert RULES.keys() <= names
