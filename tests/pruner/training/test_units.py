"""With `shrink`, training zeroes whole units, which can then be cut out with no effect."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import pruner
from pruner import PrunerError, PruningCallback, PruningHook, PruningWarning, Recipe
from tests.pruner.training.helpers import (
    RAMP,
    CrashError,
    X,
    assert_same_weights,
    crash,
    fit,
    kernels,
    network,
)

pytestmark = pytest.mark.filterwarnings("error::pruner.PruningWarning")

SHRINK = Recipe(shrink=0.75, schedule=RAMP)


def living_units(model):
    """The hidden units that the head reads, which must be those that the first layer makes."""
    made, read = kernels(model)
    np.testing.assert_array_equal(made.any(axis=0), read.any(axis=1))
    return read.any(axis=1)


@pytest.mark.slow
def test_units_go_on_the_schedule_and_stay_gone():
    model, callback, alive = network(), PruningCallback(SHRINK), []
    spy = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda _, logs: alive.append(living_units(model))
    )
    history = fit(model, callback, spy, epochs=2)
    at_4, at_6, at_8 = (16 - round(12 * (1 - (left / 8) ** 3)) for left in (6, 4, 2))
    widths = [16] * 3 + [at_4] * 2 + [at_6] * 2 + [at_8] * 2 + [4] * 3
    assert np.sum(alive, axis=1).tolist() == widths
    assert (np.diff(np.array(alive, int), axis=0) <= 0).all()
    assert history.history["sparsity"][-1] == callback.report().sparsity == 0.75
    assert list(callback.thresholds) == ["hidden"]


def test_a_report_before_the_end_has_the_present_widths():
    with pytest.warns(PruningWarning, match="before the schedule ends"):
        report = PruningHook(network(), SHRINK).report()
    assert {group.name: group.kept for group in report.groups}["hidden"] == 16
    assert "hidden" in str(report)


def test_the_smallest_units_go():
    model = network()
    made, read = kernels(model)
    size = np.linalg.norm(made, axis=0) * np.linalg.norm(read, axis=1)
    PruningHook(model, Recipe(shrink=0.5))
    np.testing.assert_array_equal(living_units(model), size > np.median(size))


def branching():
    """A residual sum, a concatenation, batch norm, attention and a Flatten."""
    keras.utils.set_random_seed(0)
    inputs = keras.Input([8])
    stream = layers.Conv1D(8, 2, padding="same", name="stem")(layers.Reshape([4, 2])(inputs))
    inner = layers.BatchNormalization()(layers.Conv1D(12, 2, padding="same", name="inner")(stream))
    stream = stream + layers.Conv1D(8, 1, name="back")(layers.Activation("sigmoid")(inner))
    stream = stream + layers.MultiHeadAttention(4, 2, name="attention")(stream, stream)
    joined = layers.Concatenate()([stream, layers.Dense(6, name="side")(stream)])
    model = keras.Model(inputs, layers.Dense(4, name="head")(layers.Flatten()(joined)))
    model.compile(keras.optimizers.AdamW(0.01, use_ema=True), "mse", steps_per_execution=2)
    return model


@pytest.mark.slow
def test_shrink_model_then_cuts_exactly_the_dead_units():
    model = branching()
    rules = [{"match": "inner/*", "shrink": 0.75}, {"match": "side/*", "skip": True}]
    callback = PruningCallback(Recipe(shrink=0.5, rules=rules))
    fit(model, callback, epochs=2)
    small, report = pruner.shrink_model(model)
    assert [group.kept for group in callback.report().groups] == [g.kept for g in report.groups]
    widths = [small.get_layer(name).kernel.shape[-1] for name in ("stem", "inner", "side")]
    assert widths == [4, 3, 6]
    assert small.get_layer("attention").num_heads == 2
    np.testing.assert_allclose(small(X), model(X), atol=1e-5)


def nudge(model, number):
    rng = np.random.default_rng(number)
    for weight in model.weights:
        weight.assign_add(rng.normal(scale=0.1, size=weight.shape).astype("float32"))


@pytest.mark.slow
def test_the_hook_gives_the_same_weights_under_xla_and_from_its_checkpoint(tmp_path):
    unbroken, resumed = network(), network()
    hook, compiled = PruningHook(unbroken, SHRINK), PruningHook(resumed, SHRINK)
    for number in range(11):
        nudge(unbroken, number)
        hook.step()
        if number == 4:
            resumed.set_weights(unbroken.get_weights())
            path = tf.train.Checkpoint(hook=hook).write(str(tmp_path / "hook"))
    tf.train.Checkpoint(hook=compiled).read(path).assert_consumed()
    step = tf.function(compiled.step, jit_compile=True)
    for number in range(5, 11):
        nudge(resumed, number)
        step()
    assert_same_weights(resumed, unbroken)
    assert living_units(resumed).sum() == 4


@pytest.mark.slow
def test_a_resumed_fit_ends_as_an_unbroken_one(tmp_path):
    first, resumed, unbroken = (network(run_eagerly=True) for _ in range(3))
    backup = keras.callbacks.BackupAndRestore(tmp_path)
    with pytest.raises(CrashError):
        fit(first, PruningCallback(SHRINK), backup, crash("on_epoch_begin", at=1), epochs=2)
    fit(resumed, PruningCallback(SHRINK), backup, epochs=2)
    fit(unbroken, PruningCallback(SHRINK), epochs=2)
    assert_same_weights(resumed, unbroken)


def test_dead_units_stay_dead_on_the_way_to_fewer():
    model = network()
    PruningHook(model, Recipe(shrink=0.5))
    dead = ~living_units(model)
    hook = PruningHook(model, SHRINK)
    for number in range(10):
        nudge(model, number)
        hook.step()
        assert not living_units(model)[dead].any()
    assert living_units(model).sum() == 4


@pytest.mark.slow
def test_only_a_student_is_shrunk_even_if_its_features_are_matched():
    teacher, student = network(), network()
    teacher.name, student.name = "large", "small"
    features = keras.distillation.FeatureDistillation("mse", "hidden", "hidden")
    callback = PruningCallback(SHRINK)
    distiller = keras.distillation.Distiller(teacher, student, features)
    distiller.compile("sgd", "mse", run_eagerly=True)
    fit(distiller, callback, epochs=2)
    assert [living_units(model).sum() for model in (teacher, student)] == [16, 4]
    assert list(callback.thresholds) == ["small/hidden"]


@pytest.mark.parametrize("key", ["shrink", "sparsity"])
def test_auto_is_refused_before_training(key):
    recipe = Recipe(**{key: "auto"}, goal={"max_drop": 0.01})
    with pytest.raises(PrunerError, match=f"{key}: auto .* give an amount"):
        PruningCallback(recipe)
    with pytest.raises(PrunerError, match=f"{key}: auto .* give an amount"):
        PruningHook(network(), recipe)


def test_keys_for_one_shot_pruning_are_said_not_to_apply():
    recipe = Recipe(shrink=0.5, goal={"speedup": 2}, recover={"epochs": 1})
    with pytest.warns(PruningWarning, match="ignores the recipe's goal and recover"):
        assert PruningHook(network(), recipe).report().sparsity == 0.5


def test_what_cannot_be_shrunk_is_refused():
    model = network()
    with pytest.raises(PrunerError, match="only a Keras 3 model"):
        PruningHook(model.weights, SHRINK)
    with pytest.raises(PrunerError, match="threshold_decay"):
        PruningHook(model, Recipe(shrink=0.5, schedule=RAMP | {"threshold_decay": 0.5}))
    with pytest.raises(PrunerError, match="nothing can be cut"):
        PruningHook(keras.Sequential([keras.Input([8]), layers.Dense(4)]), SHRINK)
    assert all(kernel.all() for kernel in kernels(model))
