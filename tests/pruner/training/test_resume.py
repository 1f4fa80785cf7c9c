"""A run that is broken off and resumed gives the weights of an unbroken one."""

import keras
import pytest
import tensorflow as tf

from pruner import PrunerError, PruningCallback, PruningWarning, Recipe
from tests.pruner.training.helpers import (
    RECIPE,
    CrashError,
    X,
    Y,
    assert_same_weights,
    crash,
    fit,
    kernels,
    network,
    share_of_zeros,
)

pytestmark = [
    pytest.mark.filterwarnings("error::pruner.PruningWarning"),
    pytest.mark.filterwarnings("ignore:.*(will stop at|before the schedule):pruner.PruningWarning"),
]

OFF_THE_EPOCHS = {"begin_step": 1, "end_step": 11, "frequency": 4}
DECAYING = Recipe(sparsity=0.75, schedule=OFF_THE_EPOCHS | {"threshold_decay": 0.5})
UNKNOWN_LENGTH = {
    "x": tf.data.Dataset.from_tensor_slices((X, Y)).batch(4).filter(lambda x, y: True),
    "y": None,
}


def unbroken(recipe, model=None, **options):
    model = model or network()
    fit(model, PruningCallback(recipe), **options)
    assert share_of_zeros(*kernels(model)) > 0.3
    return model


@pytest.mark.slow
@pytest.mark.parametrize(
    ("recipe", "epoch", "order"),
    [
        (Recipe(sparsity=0.75, block=(2, 2)), 1, 1),
        (Recipe(sparsity=0.7, block=(3, 3), allocation="global", schedule=OFF_THE_EPOCHS), 1, -1),
        (Recipe(threshold=0.25, schedule=OFF_THE_EPOCHS), 2, 1),
    ],
    ids=["fitted ramp", "global", "threshold"],
)
def test_backup_and_restore(recipe, epoch, order, tmp_path):
    def callbacks():
        return [PruningCallback(recipe), keras.callbacks.BackupAndRestore(tmp_path)][::order]

    with pytest.raises(CrashError):
        fit(network(), *callbacks(), crash("on_epoch_begin", at=epoch))
    resumed = network()
    fit(resumed, *callbacks())
    assert_same_weights(resumed, unbroken(recipe))


@pytest.mark.slow
@pytest.mark.parametrize("data", [{}, UNKNOWN_LENGTH], ids=["arrays", "unknown length"])
def test_initial_epoch_on_a_reloaded_model(data, tmp_path):
    def make():
        optimizer = keras.optimizers.SGD(0.1, momentum=0.9, gradient_accumulation_steps=2)
        return network(optimizer, steps_per_execution=4)

    first = make()
    fit(first, PruningCallback(RECIPE), epochs=1, **data)
    first.save(tmp_path / "model.keras")
    resumed = keras.saving.load_model(tmp_path / "model.keras")
    fit(resumed, PruningCallback(RECIPE), initial_epoch=1, **data)
    assert_same_weights(resumed, unbroken(RECIPE, make(), **data))


@pytest.mark.slow
def test_one_callback_continues_across_fits_with_its_thresholds():
    model, callback = network(), PruningCallback(DECAYING)
    for _ in range(3):
        fit(model, callback, epochs=1)
    assert_same_weights(model, unbroken(DECAYING))


@pytest.mark.slow
def test_a_new_callback_continues_a_model_that_it_finds_on_schedule():
    model = network()
    fit(model, PruningCallback(RECIPE), epochs=1)
    fit(model, PruningCallback(RECIPE), epochs=2)
    assert_same_weights(model, unbroken(RECIPE))


@pytest.mark.slow
def test_resuming_does_not_freeze_a_kernel_that_is_still_all_zeros():
    model = network(hidden=keras.layers.Dense(16, kernel_initializer="zeros"))
    recipe = Recipe(
        sparsity=0.75, rules=[{"match": "head/*", "skip": True}], schedule=RECIPE.schedule
    )
    fit(model, PruningCallback(recipe), initial_epoch=2)
    assert share_of_zeros(kernels(model)[0]) == 0.75


@pytest.mark.slow
def test_lost_thresholds_are_named():
    model = network()
    fit(model, PruningCallback(DECAYING), epochs=1)
    with pytest.warns(PruningWarning, match="threshold_decay.*PruningHook"):
        fit(model, PruningCallback(DECAYING), initial_epoch=1)
    assert share_of_zeros(*kernels(model)) == 0.75


@pytest.mark.slow
def test_dense_weights_behind_the_schedule_catch_up_with_a_warning():
    model = network()
    with pytest.warns(PruningWarning, match="jumps to 75.0%"):
        fit(model, PruningCallback(RECIPE), initial_epoch=2)
    assert share_of_zeros(*kernels(model)) == 0.75


@pytest.mark.slow
def test_dense_weights_with_no_schedule_get_a_ramp_over_the_epochs_that_are_left():
    history = fit(network(), PruningCallback(Recipe(sparsity=0.75)), initial_epoch=20, epochs=23)
    first, *_, last = history.history["sparsity"]
    assert 0 < first < 0.7 < last == 0.75


def test_an_unknown_first_step_is_an_error():
    with pytest.raises(PrunerError, match="pass steps_per_epoch"):
        fit(network(), PruningCallback(RECIPE), initial_epoch=1, **UNKNOWN_LENGTH)
