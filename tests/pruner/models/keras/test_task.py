import keras
import pytest
from keras import layers, losses

from pruner.models.keras.model import KerasModel


@pytest.mark.parametrize(
    ("last", "loss", "task"),
    [
        (layers.Dense(3), losses.SparseCategoricalCrossentropy(from_logits=True), "logits"),
        (layers.Dense(3), losses.CategoricalCrossentropy(from_logits=True), "logits"),
        (layers.ReLU(), "categorical_crossentropy", "probabilities"),
        (layers.Dense(3, "softmax"), None, "probabilities"),
        (keras.Sequential([layers.Softmax()]), None, "probabilities"),
        (layers.UnitNormalization(), None, "embedding"),
        (layers.Dense(3), "mse", "scores"),
        (layers.Dense(3), None, "other"),
        (layers.Dense(3, "tanh"), "hinge", "binary logits"),
        (layers.Dense(3, "log_softmax"), None, "logits"),
        (layers.Dense(3, "sigmoid"), None, "binary probabilities"),
        (layers.Activation("hard_sigmoid"), None, "binary probabilities"),
        (layers.Dense(3, "sigmoid"), losses.MeanSquaredError(), "scores"),
        (layers.Dense(3, "sigmoid"), "categorical_crossentropy", "probabilities"),
        (layers.Dense(3), losses.BinaryFocalCrossentropy(from_logits=True), "binary logits"),
        (layers.ReLU(max_value=1), losses.binary_crossentropy, "binary probabilities"),
        (keras.ops.sigmoid, None, "binary probabilities"),
        (keras.ops.softmax, None, "probabilities"),
        (keras.activations.softmax, None, "probabilities"),
        (keras.Sequential([layers.Softmax(), layers.Dropout(0.1)]), None, "probabilities"),
        (keras.Sequential([layers.Softmax(), layers.Activation("tanh")]), None, "other"),
        (keras.Sequential([layers.Softmax(), layers.Reshape([2, 2])]), None, "other"),
        (keras.Sequential([layers.Reshape([2, 2]), layers.Softmax(axis=1)]), None, "other"),
        (
            keras.Sequential(
                [
                    layers.RepeatVector(2),
                    layers.TimeDistributed(layers.Dense(3, "sigmoid")),
                    layers.Flatten(),
                ]
            ),
            None,
            "binary probabilities",
        ),
    ],
)
def test_the_last_layer_or_the_loss_says_what_the_output_is(last, loss, task):
    inputs = keras.Input([4])
    model = keras.Model(inputs, last(inputs))
    model.compile(loss=loss)
    assert KerasModel(model).task == task


def test_each_output_has_its_task_in_the_declared_order():
    x = keras.Input([4])
    outputs = {"tags": layers.Dense(3)(x), "box": layers.Dense(4)(x), "kind": layers.Softmax()(x)}
    model = keras.Model(x, outputs)
    model.compile(loss={"tags": losses.BinaryCrossentropy(from_logits=True), "box": "mae"})
    assert list(KerasModel(model).output_tasks.items()) == [
        ("tags", "binary logits"),
        ("box", "scores"),
        ("kind", "probabilities"),
    ]
