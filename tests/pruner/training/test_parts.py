"""A model that trains may hold several networks and several optimizers."""

from types import SimpleNamespace

import keras
import numpy as np
import pytest
import tensorflow as tf

from pruner import PrunerError, PruningCallback, PruningHook, PruningWarning, Recipe
from tests.pruner.training.helpers import X, Y, fit, kernels, network, share_of_zeros

pytestmark = pytest.mark.filterwarnings("error::pruner.PruningWarning")

HALF = Recipe(sparsity=0.5, schedule={"begin_step": 2, "end_step": 2})


def named(name):
    model = network()
    model.name = name
    return model


def zeros(*models):
    return [share_of_zeros(*kernels(model)) for model in models]


class Holder(keras.Model):
    """Trains its first network toward the labels, with whatever else it is given to hold."""

    def __init__(self, **attributes):
        super().__init__()
        for name, value in attributes.items():
            setattr(self, name, value)
        self.compile("sgd", "mse", run_eagerly=True)

    def call(self, inputs):
        return self.layers[0](inputs)

    def train_step(self, data):
        return descend(self.layers[0], self.optimizer)


def descend(model, optimizer):
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean((model(X) - Y) ** 2)
    optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)
    return {"loss": loss}


@pytest.mark.slow
@pytest.mark.parametrize("rules", [[], [{"match": "large/*", "skip": True}]])
def test_a_distiller_has_only_its_student_pruned(rules):
    teacher, student = named("large"), named("small")
    distiller = keras.distillation.Distiller(
        teacher, student, keras.distillation.LogitsDistillation()
    )
    distiller.compile("sgd", "mse", run_eagerly=True)
    callback = PruningCallback(Recipe(**HALF.model_dump() | {"rules": rules}))
    fit(distiller, callback, epochs=1)
    assert zeros(teacher, student) == [0, 0.5]
    assert list(callback.masks) == ["small/hidden/kernel", "small/head/kernel"]
    assert callback.report().sparsity == 0.5


def test_teachers_are_known_in_a_distiller_of_ones_own_and_by_the_hook():
    student, *teachers = map(named, "abc")
    distiller = Holder(student_net=student, teachers=teachers)
    fit(distiller, PruningCallback(HALF), epochs=1)
    assert zeros(student, *teachers) == [0.5, 0, 0]
    distiller(X)
    PruningHook(Holder(wrapped=distiller), Recipe(sparsity=0.75))
    assert zeros(student, *teachers) == [0.75, 0, 0]


def test_the_callback_can_be_told_which_model_to_prune():
    generator, critic = named("generator"), named("critic")
    recipe = Recipe(**HALF.model_dump() | {"rules": [{"match": "head/*", "skip": True}]})
    callback = PruningCallback(recipe, model=generator)
    fit(Holder(generator=generator, critic=critic), callback, epochs=1)
    assert [share_of_zeros(k) for k in kernels(generator) + kernels(critic)] == [0.5, 0, 0, 0]
    assert list(callback.masks) == ["hidden/kernel"]


def test_a_model_that_is_not_being_fitted_is_refused():
    stranger = named("copy")
    with pytest.raises(PrunerError, match="'copy', has no weight in"):
        fit(network(), PruningCallback(HALF, model=stranger))
    assert zeros(stranger) == [0]


def test_a_frozen_network_is_pruned_with_a_warning_unless_it_was_asked_for():
    features = named("features")
    features.trainable = False
    model = Holder(painter=named("painter"), features=features)
    with pytest.warns(PruningWarning, match="'features' is frozen, yet pruned"):
        fit(model, PruningCallback(HALF), epochs=1)
    fit(model, PruningCallback(HALF, model=model), epochs=1)
    assert zeros(features) == [0.5]


def compiled_with(part, optimizer):
    part.compile(optimizer, "mse")
    return {}, {}


PLACES = {
    "list": lambda part, optimizer: ({"optimizers": [keras.optimizers.SGD(), optimizer]}, {}),
    "nested": lambda part, optimizer: ({"optimizers": {"generator": (optimizer,)}}, {}),
    "compiled part": compiled_with,
    "passed": lambda part, optimizer: ({}, {"optimizer": [optimizer]}),
}


@pytest.mark.slow
@pytest.mark.parametrize("place", PLACES)
def test_averages_are_masked_wherever_their_optimizer_is_held(place):
    part, optimizer = network(), keras.optimizers.SGD(0.1, use_ema=True)
    attributes, arguments = PLACES[place](part, optimizer)

    class Adversarial(Holder):
        def train_step(self, data):
            return descend(part, optimizer)

    fit(Adversarial(part=part, **attributes), PruningCallback(HALF, **arguments), epochs=1)
    optimizer.finalize_variable_values(part.trainable_weights)
    assert zeros(part) == [0.5]


@pytest.mark.parametrize("holder", ["module", "compiled later"])
def test_the_hook_finds_averages_too(holder):
    model, optimizer = network(), keras.optimizers.SGD(0.1, use_ema=True)
    if holder == "module":
        module = tf.Module()
        module.kernels = [layer.kernel.value for layer in model.layers[1:]]
        module.optimizers = {"main": optimizer}
        hook = PruningHook(module, HALF)
    else:
        hook = PruningHook(model, HALF)
        model.compile(optimizer, "mse")
    for _ in range(3):
        descend(model, optimizer)
        hook.step()
    optimizer.finalize_variable_values(model.trainable_weights)
    assert zeros(model) == [0.5]


def test_keras_2_is_named_as_the_limit():
    # There a model is a tf.Module, and set_model is the first thing that `fit` calls.
    keras_2_model = type("Sequential", (tf.Module,), {})()
    with pytest.raises(PrunerError, match=r"tf_keras.*PruningHook"):
        PruningCallback(HALF).set_model(keras_2_model)
    with pytest.raises(PrunerError, match=r"tf_keras.*PruningHook"):
        PruningCallback(HALF, model=keras_2_model)
    kernel = tf.Variable(np.arange(1.0, 5).reshape(2, 2))
    with pytest.warns(PruningWarning, match="not a Keras 3 optimizer"):
        PruningHook(kernel, HALF, optimizer=SimpleNamespace(use_ema=True))


def test_another_backend_is_named_as_the_limit(monkeypatch):
    model = network()
    monkeypatch.setattr(keras.config, "backend", lambda: "jax")
    with pytest.raises(PrunerError, match="TensorFlow backend, not jax"):
        PruningCallback(HALF).set_model(model)
