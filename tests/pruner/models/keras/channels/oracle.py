"""The silenced model, which every cut model is held to. It uses nothing but each group's cuts."""

import keras
import numpy as np

from pruner.models.keras.channels import cut_model, find_groups
from pruner.models.keras.weights import model_weights


def randomize(model, rng):
    """Give each weight values that show in the outputs if it is cut in the wrong place."""
    for weight in model_weights(model):
        variable = weight.variable
        if variable.dtype != "float32" or variable.name == "count":
            continue
        if variable.name.endswith(("variance", "stddev", "gamma", "scale")):
            variable.assign(rng.uniform(0.7, 1.3, variable.shape))
        elif variable.name.endswith("kernel"):
            # Keras's own start is so small, if depthwise, that early layers would not matter.
            depthwise = "depthwise" in f"{type(weight.layer).__name__} {variable.name}".lower()
            fan_in = np.prod(variable.shape[: -2 if depthwise else -1])
            variable.assign(rng.normal(0, np.sqrt(1.5 / fan_in), variable.shape))
        else:
            variable.assign(rng.normal(0, 0.3, variable.shape))
        if isinstance(weight.layer, keras.layers.Normalization):
            weight.layer.finalize_state()
    return model


def samples_for(model, rng):
    def sample(tensor):
        shape = [size or 3 for size in tensor.shape]
        values = rng.integers(0, 5, shape) if "int" in tensor.dtype else rng.normal(size=shape)
        return values.astype(tensor.dtype)

    inputs = model.inputs[0] if isinstance(model, keras.Sequential) else model.input
    return keras.tree.map_structure(sample, inputs)


def keep(groups, rng, count=lambda width: (width + 1) // 2):
    """Keep `count(width)` units, at random, of each group that has no obstacle."""
    return {g: rng.permutation(g.width) < count(g.width) for g in groups if not g.obstacle}


def run(model, samples):
    return [np.asarray(y, np.float32) for y in keras.tree.flatten(model(samples))]


def run_silenced(model, kept, samples):
    variables = {weight.info.name: weight.variable for weight in model_weights(model)}
    before = model.get_weights()
    for group, units in kept.items():
        for cut in group.cuts_that("reads"):
            value = variables[cut.tensor].numpy()
            np.moveaxis(value, cut.axis, 0)[np.isin(cut.owners, np.flatnonzero(~units))] = 0
            variables[cut.tensor].assign(value)
    outputs = run(model, samples)
    model.set_weights(before)
    return outputs


def relative_error(actual, expected):
    assert [y.shape for y in actual] == [y.shape for y in expected]
    pairs = zip(actual, expected, strict=True)
    return np.max([np.abs(a - b).max() / max(np.abs(b).max(), 1e-12) for a, b in pairs])


def check_cut(model, kept, rng, tolerance=1e-4):
    small = cut_model(model, kept, {})
    samples = samples_for(model, rng)
    assert relative_error(run(small, samples), run_silenced(model, kept, samples)) < tolerance
    return small


def halved(model, tolerance=1e-4):
    """Cut half of each free group, check the result, and return the groups and the cut model."""
    rng = np.random.default_rng(0)
    groups = find_groups(randomize(model, rng))
    return groups, check_cut(model, keep(groups, rng), rng, tolerance)


def free_widths(groups):
    return [group.width for group in groups if not group.obstacle]


def around(function, shape=(4, 4, 3), width=8):
    """A model that calls `function` between a layer named `first` and one that reads it all."""
    inputs = keras.Input(shape)
    x = function(keras.layers.Dense(width, name="first")(inputs))
    return keras.Model(inputs, keras.layers.Dense(2, name="last")(x))
