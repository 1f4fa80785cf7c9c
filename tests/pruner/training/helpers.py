"""Small models, data and spies for the training tests."""

import keras
import numpy as np

from pruner import Recipe

STEPS = 6
"""In each epoch of `fit`."""
RAMP = {"begin_step": 2, "end_step": 10, "frequency": 2}
RECIPE = Recipe(sparsity=0.75, block=(2, 2), schedule=RAMP)

_rng = np.random.default_rng(0)
X = _rng.normal(size=(4 * STEPS, 8)).astype("float32")
Y = _rng.normal(size=(4 * STEPS, 4)).astype("float32")


def network(optimizer=None, hidden=None, model_class=keras.Model, **compile_options):
    keras.utils.set_random_seed(0)
    inputs = keras.Input([8])
    features = (hidden or keras.layers.Dense(16, activation="tanh", name="hidden"))(inputs)
    model = model_class(inputs, keras.layers.Dense(4, name="head")(features))
    model.compile(optimizer or keras.optimizers.SGD(0.1, momentum=0.9), "mse", **compile_options)
    return model


def fit(model, *callbacks, epochs=3, **options):
    options = {"x": X, "y": Y, "batch_size": 4, "verbose": 0} | options
    return model.fit(epochs=epochs, shuffle=False, callbacks=list(callbacks), **options)


def kernels(model):
    return [weight.numpy() for weight in model.weights if weight.name.endswith("kernel")]


def share_of_zeros(*arrays):
    return sum(np.sum(array == 0) for array in arrays) / sum(array.size for array in arrays)


def assert_same_weights(model, other):
    for ours, theirs in zip(model.get_weights(), other.get_weights(), strict=True):
        np.testing.assert_array_equal(ours, theirs)


class SpyDense(keras.layers.Dense):
    """Records, inside each forward pass, the share of zeros in the kernel that it uses."""

    def build(self, input_shape):
        super().build(input_shape)
        state = {"initializer": "zeros", "trainable": False, "autocast": False}
        self.passes = self.add_weight(shape=(), dtype="int32", **state)
        self.seen = self.add_weight(shape=(64,), dtype="float32", **state)

    def call(self, inputs):
        zeros = keras.ops.mean(keras.ops.cast(keras.ops.equal(self.kernel, 0), "float32"))
        self.seen.assign_add(zeros * keras.ops.one_hot(self.passes, 64))
        self.passes.assign_add(1)
        return super().call(inputs)

    @property
    def zeros_seen(self):
        return self.seen.numpy()[: int(self.passes.numpy())].tolist()


class CrashError(Exception):
    pass


def crash(hook, at):
    """A callback that raises in `hook` when the epoch or batch number is `at`."""

    def check(number, logs):
        if number == at:
            raise CrashError

    return keras.callbacks.LambdaCallback(**{hook: check})
