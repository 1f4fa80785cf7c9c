import keras
import pytest
from keras import layers, losses

from pruner.models.keras.task import task_of


@pytest.mark.parametrize(
    ("last", "loss", "task"),
    [
        (layers.Dense(3), losses.SparseCategoricalCrossentropy(from_logits=True), "logits"),
        (layers.Dense(3), losses.CategoricalCrossentropy(from_logits=True), "logits"),
        (layers.ReLU(), "categorical_crossentropy", "probabilities"),
        (layers.Dense(3, "softmax"), None, "probabilities"),
        (keras.Sequential([layers.Softmax()]), None, "probabilities"),
        (layers.UnitNormalization(), None, "embedding"),
        (layers.Dense(3), "mse", "other"),
    ],
)
def test_the_last_layer_or_the_loss_says_what_the_output_is(last, loss, task):
    inputs = keras.Input([4])
    model = keras.Model(inputs, last(inputs))
    model.compile(loss=loss)
    assert task_of(model) == task
