"""A model that comes in pruned never grows its blocks back."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from pruner import PruningCallback, PruningHook, Recipe, prune_model
from tests.pruner.training.helpers import (
    RAMP,
    RECIPE,
    CrashError,
    assert_same_weights,
    crash,
    fit,
    kernels,
    network,
    share_of_zeros,
)

pytestmark = pytest.mark.filterwarnings("error::pruner.PruningWarning")


def zeros_of(model):
    return np.concatenate([kernel.ravel() == 0 for kernel in kernels(model)])


def fit_and_check_that_zeros_stay(model, recipe, *callbacks, **options):
    gone, revived = zeros_of(model), []
    check = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda _, logs: revived.append(int((gone & ~zeros_of(model)).sum()))
    )
    fit(model, PruningCallback(recipe), check, *callbacks, **options)
    assert set(revived) == {0}


def pruned(**options):
    model = network(run_eagerly=True)
    prune_model(model, Recipe(**{"sparsity": 0.5, "block": (2, 2)} | options))
    return model


@pytest.mark.slow
def test_after_an_earlier_fit_and_a_new_optimizer():
    model = network()
    fit(model, PruningCallback(RECIPE), epochs=2)
    model.compile(keras.optimizers.SGD(0.01), "mse")
    fit_and_check_that_zeros_stay(model, RECIPE, epochs=2)
    assert share_of_zeros(*kernels(model)) == 0.75


@pytest.mark.slow
@pytest.mark.parametrize("allocation", ["uniform", "global"])
def test_from_a_file_to_exactly_a_higher_sparsity(allocation, tmp_path):
    pruned().save_weights(tmp_path / "pruned.weights.h5")
    model = network(run_eagerly=True)
    model.load_weights(tmp_path / "pruned.weights.h5")
    recipe = Recipe(sparsity=0.75, block=(2, 2), allocation=allocation)
    fit_and_check_that_zeros_stay(model, recipe, epochs=2)
    assert share_of_zeros(*kernels(model)) == 0.75


@pytest.mark.slow
@pytest.mark.parametrize("recipe", [{"sparsity": 0.75, "block": (4, 1)}, {"sparsity": 0.25}])
def test_under_other_blocks_or_a_lower_sparsity(recipe):
    fit_and_check_that_zeros_stay(pruned(), Recipe(**recipe), epochs=1)


@pytest.mark.slow
def test_when_such_a_run_is_resumed(tmp_path):
    recipe = Recipe(sparsity=0.75, block=(2, 2), schedule=RAMP | {"end_step": 16, "power": 1})
    backup = keras.callbacks.BackupAndRestore(tmp_path)
    with pytest.raises(CrashError):
        fit(pruned(), PruningCallback(recipe), backup, crash("on_epoch_begin", at=1))
    resumed, unbroken = network(run_eagerly=True), pruned()
    fit(resumed, PruningCallback(recipe), backup)
    fit_and_check_that_zeros_stay(unbroken, recipe)
    assert_same_weights(resumed, unbroken)


def nudge(model):
    for weight in model.weights:
        weight.assign_add(tf.fill(weight.shape, 0.01))


@pytest.mark.slow
@pytest.mark.parametrize("jit_compile", [False, True])
def test_with_the_hook_and_its_checkpoint(jit_compile, tmp_path):
    first, model = pruned(), network()
    gone = zeros_of(first)
    path = tf.train.Checkpoint(hook=PruningHook(first, RECIPE)).write(str(tmp_path / "hook"))
    hook = PruningHook(model, RECIPE)
    tf.train.Checkpoint(hook=hook).read(path).assert_consumed()
    step = tf.function(hook.step, jit_compile=True) if jit_compile else hook.step
    for _ in range(10):
        nudge(model)
        step()
        assert zeros_of(model)[gone].all()
    assert share_of_zeros(*kernels(model)) == 0.75


def with_one_zero():
    values = np.random.default_rng(0).normal(size=(40, 40)).astype("float32")
    values[0, 0] = 0
    return keras.Variable(values)


def clipped():
    variable = keras.Variable(np.maximum(with_one_zero().numpy(), 0))
    variable.constraint = keras.constraints.NonNeg()
    return variable


@pytest.mark.parametrize(
    "make",
    [lambda: tf.Variable(tf.zeros([4, 4])), lambda: tf.Variable(tf.eye(4)), with_one_zero, clipped],
    ids=["zeros", "identity", "by chance", "NonNeg"],
)
def test_zeros_that_are_not_from_pruning_are_free_to_move(make):
    hook = PruningHook({"kernel": make()}, RECIPE)
    assert hook.masks["kernel"].numpy().all()


def test_a_ramp_that_falls_still_frees_what_this_run_removed():
    model = network()
    recipe = Recipe(sparsity=0.5, schedule={"frequency": 1})
    hook = PruningHook(model, recipe, ramp=lambda step: float(step == 0))
    assert share_of_zeros(*kernels(model)) == 0.5
    hook.step()
    assert all(mask.numpy().all() for mask in hook.masks.values())
