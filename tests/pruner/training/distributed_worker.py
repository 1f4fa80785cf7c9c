"""Trains under a strategy, in a process of its own, and saves what each replica holds."""

import os
import sys

import keras
import numpy as np
import tensorflow as tf

from pruner import PruningCallback, PruningHook
from tests.pruner.training import second_device
from tests.pruner.training.helpers import RECIPE, X, Y, fit, network


def by_replica(strategy, variables):
    """An array of [replicas, weights]."""
    parts = strategy.run(lambda: [tf.reshape(v, [-1]) for v in variables()])
    return np.array([np.concatenate(part) for part in strategy.experimental_local_results(parts)])


def state(strategy, model, pruning):
    kernels = [layer.kernel for layer in model.layers[1:]]
    masks = by_replica(strategy, lambda: pruning.masks.values())
    return np.stack([by_replica(strategy, lambda: kernels), masks])


def with_fit(strategy):
    with strategy.scope():
        model = network(keras.optimizers.SGD(0.1, use_ema=True))
    callback = PruningCallback(RECIPE)
    fit(model, callback)
    return state(strategy, model, callback)


def with_loop(strategy, step_in_replica):
    with strategy.scope():
        model = network()
        model.optimizer.build(model.trainable_weights)
    hook = PruningHook(model, RECIPE)

    def replica_step():
        own = tf.distribute.get_replica_context().replica_id_in_sync_group
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((model(tf.gather(X, [own])) - tf.gather(Y, [own])) ** 2)
        model.optimizer.apply(tape.gradient(loss, model.trainable_weights))
        if step_in_replica:
            hook.step()

    train_step = tf.function(lambda: strategy.run(replica_step), autograph=False)
    for _ in range(12):
        train_step()
        if not step_in_replica:
            hook.step()
    return state(strategy, model, hook)


if __name__ == "__main__":
    if "TF_CONFIG" in os.environ:
        strategy, results = tf.distribute.MultiWorkerMirroredStrategy(), {}
    else:
        cpu = tf.config.list_physical_devices("CPU")[0]
        tf.config.set_logical_device_configuration(
            cpu, [tf.config.LogicalDeviceConfiguration()] * 2
        )
        second_device.check_compute_mask()
        second_device.check_updates()
        strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
        results = {"fit": with_fit(strategy)}
    results["inside"] = with_loop(strategy, step_in_replica=True)
    results["outside"] = with_loop(strategy, step_in_replica=False)
    np.savez(sys.argv[1], **results)
