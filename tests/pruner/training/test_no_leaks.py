"""Removed weights are zero in every forward pass and file, however the model trains."""

import zipfile
from types import SimpleNamespace
from unittest import mock

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, optimizers

from pruner import PruningCallback, PruningHook, Recipe
from pruner.models.keras.weights import model_weights
from pruner.training import masking, patches
from tests.pruner.training.helpers import (
    RECIPE,
    STEPS,
    SpyDense,
    X,
    Y,
    fit,
    kernels,
    network,
    share_of_zeros,
)

pytestmark = pytest.mark.filterwarnings("error::pruner.PruningWarning")

AT_STEP_4 = Recipe(sparsity=0.75, block=(2, 2), schedule={"begin_step": 4, "end_step": 4})


class TwoUpdates(keras.Model):
    def train_step(self, data):
        super().train_step(data)
        return super().train_step(data)


class RawVariables(keras.Model):
    def train_step(self, data):
        raw = [weight.value for weight in self.trainable_weights]
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((self(data[0]) - data[1]) ** 2)
        self.optimizer.apply(tape.gradient(loss, raw), raw)
        return {"loss": loss}


class OwnTrace(keras.Model):
    @tf.function
    def train_step(self, data):
        return super().train_step(data)


def averaging(**options):
    return optimizers.SGD(0.1, use_ema=True, ema_momentum=0.5, **options)


SETUPS = {
    "eager": lambda: {"run_eagerly": True},
    "xla, 4 steps at once": lambda: {"jit_compile": True, "steps_per_execution": 4},
    "weight decay": lambda: {"optimizer": optimizers.AdamW(0.1, weight_decay=0.1)},
    "averaging": lambda: {"optimizer": averaging(ema_overwrite_frequency=5)},
    "accumulation": lambda: {"optimizer": averaging(gradient_accumulation_steps=2)},
    "loss scale": lambda: {"optimizer": optimizers.LossScaleOptimizer(averaging(), 8.0)},
    "two optimizers": lambda: {
        "optimizer": optimizers.MultiOptimizer(
            optimizers.OptimizerMap(optimizers.SGD(), {"spy/.*": averaging()})
        )
    },
    "raw variables": lambda: {"model_class": RawVariables, "steps_per_execution": 2},
    "own trace": lambda: {"model_class": OwnTrace, "steps_per_execution": 2},
}


@pytest.mark.slow
@pytest.mark.parametrize("setup", SETUPS)
def test_every_forward_pass_sees_the_zeros(setup):
    if setup == "two optimizers" and not hasattr(optimizers, "MultiOptimizer"):
        pytest.skip("this Keras has no MultiOptimizer")
    dtype = "mixed_float16" if setup == "loss scale" else "float32"
    spy = SpyDense(16, name="spy", dtype=dtype)
    model = network(hidden=spy, **SETUPS[setup]())
    history = fit(model, PruningCallback(AT_STEP_4), epochs=2)
    assert spy.zeros_seen == [0] * 4 + [0.75] * (2 * STEPS - 4)
    assert share_of_zeros(*kernels(model)) == 0.75
    assert history.history["sparsity"] == [0.75, 0.75]


@pytest.mark.slow
def test_a_step_with_several_updates_is_masked_after_each():
    spy = SpyDense(16)
    fit(network(hidden=spy, model_class=TwoUpdates), PruningCallback(AT_STEP_4), epochs=1)
    assert spy.zeros_seen == [0] * 8 + [0.75] * 4


@pytest.mark.slow
def test_the_users_constraint_holds_too_and_is_given_back():
    class ShiftedUnitNorm(keras.constraints.UnitNorm):
        def __call__(self, weights):
            return super().__call__(weights) + 1e-6

    shifted_unit_norm = ShiftedUnitNorm()
    spy = SpyDense(16, kernel_constraint=shifted_unit_norm)
    recipe = AT_STEP_4.model_copy(update={"balanced": True})
    fit(network(hidden=spy), PruningCallback(recipe), epochs=1)
    assert spy.zeros_seen == [0] * 4 + [0.75] * 2
    np.testing.assert_allclose(np.linalg.norm(spy.kernel.numpy(), axis=0), 1, atol=1e-4)
    assert spy.kernel.constraint is shifted_unit_norm


@pytest.mark.slow
@pytest.mark.parametrize("order", [1, -1], ids=["first", "last"])
def test_validation_and_files_have_the_zeros_in_any_order_of_callbacks(order, tmp_path):
    model, validated = network(averaging()), []
    callbacks = [
        PruningCallback(AT_STEP_4),
        keras.callbacks.SwapEMAWeights(swap_on_epoch=True),
        keras.callbacks.LambdaCallback(
            on_test_batch_begin=lambda *_, **__: validated.append(share_of_zeros(*kernels(model)))
        ),
        keras.callbacks.ModelCheckpoint(
            tmp_path / "{batch}.weights.h5", save_weights_only=True, save_freq=2
        ),
    ]
    fit(model, *callbacks[::order], epochs=1, validation_data=(X[:4], Y[:4]))
    assert validated == [0.75]
    for batch in (4, 6):
        model.load_weights(tmp_path / f"{batch}.weights.h5")
        assert share_of_zeros(*kernels(model)) == 0.75
        model.optimizer.finalize_variable_values(model.trainable_weights)
        assert share_of_zeros(*kernels(model)) == 0.75


@pytest.mark.slow
def test_a_model_saved_during_fit_has_no_trace_of_this_package(tmp_path):
    path = tmp_path / "model.keras"
    fit(network(), PruningCallback(RECIPE), keras.callbacks.ModelCheckpoint(path), epochs=2)
    config = zipfile.ZipFile(path).read("config.json").lower()
    assert b"prun" not in config
    assert b'constrain"' not in config
    loaded = keras.saving.load_model(path)
    assert share_of_zeros(*kernels(loaded)) == 0.75
    assert [weight.constraint for weight in loaded.weights] == [None] * 4


@pytest.mark.slow
def test_compiling_again_during_fit_does_not_lose_the_masks():
    spy = SpyDense(16)
    model = network(hidden=spy)
    retrace = keras.callbacks.LambdaCallback(
        on_epoch_begin=lambda epoch, logs: model.make_train_function(force=True)
    )
    fit(model, PruningCallback(AT_STEP_4), retrace, epochs=2)
    assert spy.zeros_seen == [0] * 4 + [0.75] * (2 * STEPS - 4)


@pytest.mark.slow
def test_every_kind_of_layer_is_pruned():
    keras.utils.set_random_seed(0)
    inputs = keras.Input([8])
    shared = layers.Dense(8)
    nested = keras.Sequential([layers.EinsumDense("ab,cb->ac", 16), layers.Reshape([4, 4])])
    line = nested(shared(shared(inputs)))
    plane, volume = layers.Reshape([2, 2, 4])(line), layers.Reshape([1, 2, 2, 4])(line)
    branches = [
        layers.MultiHeadAttention(2, 2)(line, line),
        layers.Conv1D(4, 2)(line),
        layers.Conv2D(4, 2)(plane),
        layers.Conv3D(4, 1)(volume),
        layers.Conv2DTranspose(8, 2)(plane),
        layers.SeparableConv2D(4, 2)(plane),
        layers.LSTM(4, unroll=True)(line[:, :2]),
        layers.GRU(4, unroll=True)(line[:, :2]),
    ]
    joined = layers.Concatenate()([layers.Flatten()(branch) for branch in branches])
    model = keras.Model(inputs, layers.Dense(4)(joined))
    model.compile(optimizers.SGD(0.01), "mse")
    callback = PruningCallback(AT_STEP_4)
    fit(model, callback, epochs=1)

    weights = {weight.info.name: weight.variable.numpy() for weight in model_weights(model)}
    assert len(callback.masks) == 16
    for name, mask in callback.masks.items():
        np.testing.assert_array_equal(weights[name] != 0, mask, err_msg=name)
        assert share_of_zeros(weights[name]) == 0.75
    assert all(weights[name].all() for name in weights if "depthwise" in name)


class Adversaries(keras.Model):
    """Like a GAN, it has no `call`, and optimizers of its own."""

    def __init__(self, *parts):
        super().__init__()
        self.parts, self.first, self.second = list(parts), averaging(), averaging()

    def train_step(self, data):
        for part, optimizer in zip(self.parts, (self.first, self.second), strict=True):
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean((part(data[0]) - data[1]) ** 2)
            weights = part.trainable_weights
            optimizer.apply(tape.gradient(loss, weights), weights)
        return {"loss": loss}


def test_a_model_of_parts_with_their_own_optimizers():
    model = Adversaries(*(keras.Sequential([keras.Input([8]), SpyDense(4)]) for _ in range(2)))
    model.compile()
    fit(model, PruningCallback(AT_STEP_4), epochs=1)
    for part, optimizer in zip(model.parts, (model.first, model.second), strict=True):
        assert part.layers[0].zeros_seen == [0] * 4 + [0.75] * 2
        optimizer.finalize_variable_values(part.trainable_weights)
        assert share_of_zeros(*kernels(part)) == 0.75


class Subclassed(keras.Model):
    def __init__(self, backbone):
        super().__init__()
        self.backbone, self.head = backbone, layers.Dense(4)

    def call(self, inputs):
        return self.head(self.backbone(inputs))


@pytest.mark.slow
@pytest.mark.parametrize("steps_per_execution", [1, 4])
def test_a_model_that_fit_has_yet_to_build_keeps_the_zeros_of_its_built_parts(steps_per_execution):
    spy = SpyDense(16)
    spy.build((None, 8))
    spy.kernel.assign(spy.kernel.numpy() * (np.arange(16) % 2))
    model = Subclassed(spy)
    model.compile("sgd", "mse", steps_per_execution=steps_per_execution)
    fit(model, PruningCallback(Recipe(keep_zeros=True)), epochs=1)
    assert set(spy.zeros_seen) == {0.5}
    assert int(model.optimizer.iterations.numpy()) == STEPS


@pytest.mark.slow
@pytest.mark.parametrize("setup", ["averaging", "raw variables", "xla, 4 steps at once"])
def test_kernels_that_are_not_masked_before_the_first_update_are_masked_after(setup, monkeypatch):
    monkeypatch.setattr(masking, "_SMALLEST_SKIPPED", 0)
    test_every_forward_pass_sees_the_zeros(setup)


def test_no_mask_is_applied_before_the_first_update(monkeypatch):
    monkeypatch.setattr(masking, "_SMALLEST_SKIPPED", 0)
    applied, seen, where = tf.Variable(0), [], tf.where

    def counting_where(*arguments):
        if not tf.executing_eagerly():
            applied.assign_add(1)
        return where(*arguments)

    monkeypatch.setattr(masking, "tf", SimpleNamespace(**vars(tf) | {"where": counting_where}))
    log = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda _, logs: seen.append(int(applied))
    )
    fit(network(), PruningCallback(AT_STEP_4), log, epochs=1)
    assert seen == [0, 0, 0, 0, 2, 4]


@pytest.mark.slow
def test_constraints_are_installed_only_while_the_step_is_traced(monkeypatch):
    installed, seen = mock.Mock(wraps=patches._MaskConstraint.installed), []
    monkeypatch.setattr(patches._MaskConstraint, "installed", lambda self: installed(self))
    log = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda _, logs: seen.append(installed.call_count)
    )
    fit(network(), PruningCallback(AT_STEP_4), log, epochs=1)
    assert seen[0] == seen[-1] > 0


def test_a_restored_hook_masks_before_it_makes_an_update(monkeypatch, tmp_path):
    monkeypatch.setattr(masking, "_SMALLEST_SKIPPED", 0)
    kernel = tf.Variable(X[:8], name="kernel")
    first, second = PruningHook([kernel], AT_STEP_4), PruningHook([kernel], AT_STEP_4)
    for _ in range(4):
        first.step()
    tf.train.Checkpoint(hook=second).restore(tf.train.Checkpoint(hook=first).save(tmp_path / "c"))
    kernel.assign(X[:8])
    second.step()
    assert share_of_zeros(kernel.numpy()) == 0.75
