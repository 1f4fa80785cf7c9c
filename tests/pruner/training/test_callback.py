import csv

import keras
import numpy as np
import pytest
import tensorflow as tf
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from pruner import PrunerError, PruningCallback, PruningHook, PruningWarning, Recipe
from tests.pruner.training.helpers import (
    RECIPE,
    STEPS,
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

pytestmark = pytest.mark.filterwarnings("error::pruner.PruningWarning")


def sparsity_by_step(model, callback, **options):
    seen = []
    log = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda batch, logs: seen.append(share_of_zeros(*kernels(model)))
    )
    fit(model, log, callback, **options)
    return seen


@pytest.mark.slow
def test_the_callback_and_the_hook_train_alike():
    fitted, looped = network(), network()
    callback, hook = PruningCallback(RECIPE), PruningHook(looped, RECIPE)
    after_each_step = keras.callbacks.LambdaCallback(on_train_batch_end=lambda _, logs: hook.step())
    fit(fitted, callback)
    fit(looped, after_each_step)
    assert_same_weights(fitted, looped)
    assert callback.thresholds == hook.thresholds
    assert callback.report() == hook.report()
    assert callback.report().sparsity == 0.75


@pytest.mark.slow
def test_with_no_schedule_the_ramp_fits_the_run():
    seen = sparsity_by_step(network(), PruningCallback(Recipe(sparsity=0.75)), epochs=5)
    ramp = [0.75 * (1 - (1 - done / 18) ** 3) for done in range(19)]
    assert seen == pytest.approx([0] * 2 + ramp + [0.75] * 9, abs=0.01)


def test_with_no_schedule_a_run_of_unknown_length_asks_for_one():
    data = tf.data.Dataset.from_tensor_slices((X, Y)).batch(4).filter(lambda x, y: True)
    with pytest.raises(PrunerError, match=r"length of the run is unknown.*end_step"):
        fit(network(), PruningCallback(Recipe(sparsity=0.5)), x=data, y=None)


@pytest.mark.slow
def test_the_schedule_starts_with_the_pruning_fit_after_a_dense_one():
    model = network()
    fit(model)
    seen = sparsity_by_step(model, PruningCallback(RECIPE))
    assert seen[:3] == [0, 0, 0]
    assert 0 < seen[3] < seen[5] < seen[9] == seen[-1] == 0.75


@pytest.mark.slow
def test_a_function_of_the_step_is_followed_to_the_end_of_the_run():
    callback = PruningCallback(Recipe(sparsity=0.75), ramp=lambda step: step // 3 / 2)
    assert sparsity_by_step(network(), callback, epochs=1) == [0, 0, 0.375, 0.375, 0.375, 0.75]


@pytest.mark.slow
@pytest.mark.parametrize("amount", [{"pattern": "2:4"}, {"threshold": 0.3}])
def test_patterns_and_thresholds_hold(amount):
    model, callback = network(), PruningCallback(Recipe(**amount))
    fit(model, callback)
    kept = kernels(model)[0] != 0
    np.testing.assert_array_equal(kept, callback.masks["hidden/kernel"])
    if "pattern" in amount:
        assert (kept.reshape(2, 4, 16).sum(axis=1) == 2).all()
    else:
        assert callback.thresholds["hidden/kernel"] == 0.3
        assert 0 < kept.mean() < 0.6


@pytest.mark.slow
def test_sparsity_is_in_every_log_even_of_earlier_callbacks(tmp_path, capsys):
    loggers = keras.callbacks.CSVLogger(tmp_path / "log.csv"), keras.callbacks.TensorBoard(tmp_path)
    history = fit(network(), *loggers, PruningCallback(RECIPE), verbose=1, validation_data=(X, Y))
    assert set(history.history) == {"loss", "sparsity", "val_loss"}
    expected = pytest.approx([124 / 192, 0.75, 0.75])
    assert history.history["sparsity"] == expected
    rows = csv.DictReader((tmp_path / "log.csv").read_text().splitlines())
    assert [float(row["sparsity"]) for row in rows] == expected
    events = EventAccumulator(str(tmp_path / "train")).Reload().Tensors("epoch_sparsity")
    assert [float(tf.make_ndarray(event.tensor_proto)) for event in events] == expected
    assert "sparsity: 0.7500" in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.parametrize("crash_in", [None, "on_epoch_end", "on_train_batch_begin"])
def test_after_fit_the_model_is_an_ordinary_one(crash_in):
    model, callback = network(), PruningCallback(Recipe(sparsity=0.5, schedule={"end_step": 0}))
    if crash_in:
        with pytest.raises(CrashError):
            fit(model, callback, crash(crash_in, at=1))
    else:
        fit(model, callback)
    assert share_of_zeros(*kernels(model)) == 0.5
    assert [weight.constraint for weight in model.weights] == [None] * 4
    history = fit(model, epochs=1, x=X[:4], y=Y[:4])
    assert share_of_zeros(*kernels(model)) < 0.1  # A unit cut off on both sides has no gradient.
    assert list(history.history) == ["loss"]
    assert not {"train_step", "_get_metrics_result_or_logs"} & set(vars(model))


@pytest.mark.slow
def test_a_short_run_warns_before_it_starts_and_names_the_sparsity_reached():
    callback = PruningCallback(RECIPE)
    with pytest.warns(PruningWarning) as caught:
        fit(network(), callback, epochs=1)
    early, late = (str(w.message) for w in caught if w.category is PruningWarning)
    assert f"will stop at step {STEPS}" in early
    assert "reached 64.6% sparsity at step 6, before the schedule ends at step 10" in late
    assert callback.report().warnings == (late,)


@pytest.mark.slow
@pytest.mark.parametrize("order", [1, -1], ids=["first", "last"])
def test_early_stopping_that_restores_denser_weights_warns(order):
    model, callback = network(), PruningCallback(RECIPE)
    stop = keras.callbacks.EarlyStopping(
        "sparsity", patience=5, mode="min", restore_best_weights=True
    )
    with pytest.warns(PruningWarning, match="leaving 64.6% sparsity .* start_from_epoch"):
        fit(model, *[callback, stop][::order])
    assert callback.report().sparsity == share_of_zeros(*kernels(model)) < 0.75


@pytest.mark.slow
def test_early_stopping_after_the_ramp_is_silent():
    model = network()
    stop = keras.callbacks.EarlyStopping("loss", restore_best_weights=True, start_from_epoch=1)
    fit(model, PruningCallback(RECIPE), stop)
    assert share_of_zeros(*kernels(model)) == 0.75


@pytest.mark.slow
def test_lora_is_named_as_keeping_a_kernel_dense():
    model = network()
    model.get_layer("hidden").enable_lora(2)
    with pytest.warns(PruningWarning, match="hidden/kernel has a LoRA adapter.*merge"):
        fit(model, PruningCallback(RECIPE))


@pytest.mark.slow
def test_quantised_kernels_are_named():
    model = network()
    model.get_layer("hidden").quantize("int8")
    with pytest.warns(PruningWarning, match="hidden/kernel is int8.*prune before quantising"):
        fit(model, PruningCallback(RECIPE))
    model.get_layer("head").quantize("int8")
    with pytest.raises(PrunerError, match="prune before quantising"):
        fit(model, PruningCallback(RECIPE))


@pytest.mark.slow
@pytest.mark.parametrize("settings", [{"keep_zeros": True}, {"threshold": 1e-20}])
def test_a_run_that_removes_nothing_warns(settings):
    with pytest.warns(PruningWarning, match="no weight was removed"):
        fit(network(), PruningCallback(Recipe(**settings)), epochs=1)


def test_a_second_callback_cannot_silently_displace_the_first():
    with pytest.raises(PrunerError, match="one PruningCallback"):
        fit(network(), PruningCallback(RECIPE), PruningCallback(RECIPE))


def test_before_fit_there_is_nothing_to_report():
    callback = PruningCallback(RECIPE)
    assert callback.masks == callback.thresholds == {}
    with pytest.raises(PrunerError, match="before `fit`"):
        callback.report()
