"""A Keras model has the same roles, layouts and masks in a file as in memory."""

import inspect

import h5py
import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

from pruner import prune_checkpoint, prune_model
from pruner.formats import open_checkpoint
from pruner.models.keras.weights import model_weights
from tests.pruner.keras_models import RECIPE, live_roles, stored_roles

SEQUENCE, IMAGE, VOLUME, CLIPS = (6, 8), (6, 6, 4), (4, 4, 4, 2), (2, 3, 3, 3, 2)

# The arguments of each built-in layer that has weights, and the shape of each of its inputs.
BUILT_IN = {
    "AdditiveAttention": ((), SEQUENCE, SEQUENCE),
    "Attention": ((True, "concat"), SEQUENCE, SEQUENCE),
    "BatchNormalization": ((), SEQUENCE),
    "Bidirectional": (lambda: [layers.LSTM(2)], SEQUENCE),
    "Conv1D": ((4, 1), SEQUENCE),
    "Conv1DTranspose": ((4, 3), SEQUENCE),
    "Conv2D": ((8, (1, 3)), IMAGE),
    "Conv2DTranspose": ((4, 3), IMAGE),
    "Conv3D": ((4, 2), VOLUME),
    "Conv3DTranspose": ((4, 2), VOLUME),
    "ConvLSTM1D": ((2, 3), IMAGE),
    "ConvLSTM2D": ((2, 3), VOLUME),
    "ConvLSTM3D": ((2, 2), CLIPS),
    "Dense": ((4,), SEQUENCE),
    "DepthwiseConv1D": ((3, 1, "valid", 2), SEQUENCE),
    "DepthwiseConv2D": ((3,), IMAGE),
    "EinsumDense": (("abc,cde->abde", (6, 2, 4), None, "de"), SEQUENCE),
    "Embedding": ((20, 8), (6,)),
    "GRU": ((4,), SEQUENCE),
    "GroupNormalization": ((2,), SEQUENCE),
    "GroupQueryAttention": ((4, 4, 2), SEQUENCE, SEQUENCE),
    "LSTM": ((4,), SEQUENCE),
    "LayerNormalization": (([1, 2],), SEQUENCE),
    "MultiHeadAttention": ((2, 4), SEQUENCE, SEQUENCE),
    "Normalization": (((1, 2),), SEQUENCE),
    "PReLU": ((), IMAGE),
    "RMSNormalization": (([1, 2],), SEQUENCE),
    "RNN": (lambda: [layers.GRUCell(4)], SEQUENCE),
    "ReversibleEmbedding": ((20, 8, False), (6,)),
    "STFTSpectrogram": (("log", 4, 2, 4), (16, 1)),
    "SeparableConv1D": ((4, 3), SEQUENCE),
    "SeparableConv2D": ((8, 3), IMAGE),
    "SimpleRNN": ((4,), SEQUENCE),
    "SpectralNormalization": (lambda: [layers.Dense(4)], SEQUENCE),
    "TernaryDense": ((4,), SEQUENCE),
    "TimeDistributed": (lambda: [layers.PReLU()], IMAGE),
}


def built_in_layers():
    """Each layer with its input tensors."""
    for name, (arguments, *shapes) in BUILT_IN.items():
        if hasattr(layers, name):
            layer = getattr(layers, name)(*(arguments() if callable(arguments) else arguments))
            inputs = [keras.Input(shape) for shape in shapes]
            takes_list = name in ("Attention", "AdditiveAttention")
            yield layer, inputs, layer(inputs) if takes_list else layer(*inputs)


def every_layer():
    built = list(built_in_layers())
    return keras.Model([x for _, inputs, _ in built for x in inputs], [y for *_, y in built])


def every_layer_as_an_attribute():
    """No file records the class of a layer that is held so."""
    model = keras.Model()
    for index, (layer, *_) in enumerate(built_in_layers()):
        setattr(model, f"held{index}", layer)
    model.built = True
    return model


def save(model, path):
    if path.name == "checkpoint":
        tf.train.Checkpoint(model=model).write(str(path))
    elif path.name == "saved_model":
        archive = keras.export.ExportArchive()
        archive.track(model)  # Tracing the model would add seconds, and no variables.
        archive.add_endpoint("serve", tf.identity, [tf.TensorSpec([])])
        archive.write_out(str(path), verbose=False)
    else:
        (model.save_weights if path.name.endswith(".weights.h5") else model.save)(path)
    return path


@pytest.mark.slow
def test_the_list_has_every_built_in_layer_that_adds_weights():
    classes = {c.__name__: c for _, c in inspect.getmembers(layers, inspect.isclass)}
    covered = {getattr(layers, name) for name in BUILT_IN if hasattr(layers, name)}
    missing = {
        name
        for name, layer in classes.items()
        if layer not in covered
        and issubclass(layer, keras.Layer)
        and any("self.add_weight(" in inspect.getsource(base) for base in own_bases(layer))
    }
    # The cells are inside the recurrent layers, and the others need JAX.
    assert missing <= {"GRUCell", "LSTMCell", "SimpleRNNCell", "FlaxLayer", "JaxLayer"}


def own_bases(layer):
    return layer.__mro__[: layer.__mro__.index(keras.Layer)]


@pytest.fixture(scope="module")
def originals():
    models = {"listed": every_layer(), "held": every_layer_as_an_attribute()}
    random = np.random.default_rng(0)
    for variable in (v for model in models.values() for v in model.weights):
        variable.assign(random.uniform(1, 2, variable.shape).astype(variable.dtype))
    return {name: (model, model.get_weights()) for name, model in models.items()}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "file"),
    [
        *(("listed", f) for f in ("m.keras", "m.weights.h5", "m.h5", "checkpoint", "saved_model")),
        *(("held", f) for f in ("m.keras", "m.weights.h5", "checkpoint")),
    ],
)
def test_every_built_in_layer_is_pruned_alike_in_a_file(kind, file, originals, tmp_path):
    model, dense = originals[kind]
    model.set_weights(dense)
    path = save(model, tmp_path / file)
    live, stored = live_roles(model), stored_roles(path)
    assert {name: stored.get(name) for name in live} == live

    prune_checkpoint(path, tmp_path / "out" / file, RECIPE)
    prune_model(model, RECIPE)
    variables = {weight.info.name: weight.variable for weight in model_weights(model)}
    with open_checkpoint(tmp_path / "out" / file) as pruned:
        for info in pruned.tensors:
            if info.name in variables or info.role == "kernel":
                expected = variables[info.follows or info.name]
                np.testing.assert_array_equal(pruned.read(info.name), expected)


def image_model(*stack):
    return keras.Sequential([keras.Input(IMAGE), layers.Conv2D(4, 3, name="conv"), *stack])


def kernels(roles):
    return {name for name, (role, _) in roles.items() if role == "kernel"}


@pytest.mark.parametrize("file", ["checkpoint", "saved_model"])
def test_a_stored_name_outranks_a_shape(file, tmp_path):
    model = image_model(
        layers.PReLU(name="a"),
        layers.PReLU(shared_axes=[1], name="b"),
        layers.RMSNormalization([2, 3], name="c"),
    )
    roles = stored_roles(save(model, tmp_path / file))
    assert roles.items() > live_roles(model).items()
    assert kernels(roles) == {"conv/kernel"}


def test_a_legacy_file_without_a_config_is_read_by_its_names(tmp_path):
    """That is what `save_weights` of tf_keras writes."""
    model = image_model(layers.PReLU(name="slope"))
    with h5py.File(save(model, tmp_path / "m.h5"), "r+") as file:
        del file.attrs["model_config"]
    assert stored_roles(tmp_path / "m.h5") == live_roles(model)


@keras.saving.register_keras_serializable("tests")
class Add(keras.Layer):
    def __init__(self, shapes, **options):
        super().__init__(**options)
        self.shapes = shapes

    def build(self, input_shape):
        self.terms = [self.add_weight(shape=s, name=name) for name, s in self.shapes.items()]

    def call(self, x):
        return sum(self.terms, x)


@pytest.mark.parametrize(
    ("input_shape", "shapes", "files"),
    [
        ((8, 8), {"pos_embedding": (1, 8, 8)}, ["m.keras", "m.weights.h5", "m.h5", "checkpoint"]),
        ((8, 8), {"cls": (1, 1, 8), "table": (1, 8, 8)}, ["m.keras", "m.weights.h5"]),
        ((4, 6, 8), {"grid": (1, 4, 6, 8)}, ["m.keras", "m.weights.h5"]),
        ((6, 8), {"table": (6, 8)}, ["m.keras"]),  # Only the config has the input's shape.
    ],
)
def test_what_a_custom_layer_adds_to_its_input_is_no_kernel(input_shape, shapes, files, tmp_path):
    dense = layers.Dense(4, name="dense")
    model = keras.Sequential([keras.Input(input_shape), Add(shapes, name="add"), dense])
    assert kernels(live_roles(model)) == {"dense/kernel"}
    for file in files:
        assert kernels(stored_roles(save(model, tmp_path / file))) == {"dense/kernel"}


def test_a_convolution_with_a_short_window_and_no_bias_is_still_a_kernel(tmp_path):
    model = keras.Model()
    model.a, model.b = (layers.Conv2D(8, size, use_bias=False) for size in (1, (1, 3)))
    model.a.name, model.b.name = "shortcut", "row"
    model.c = layers.Conv1D(8, 1, use_bias=False, name="conv")
    for layer, shape in ((model.a, IMAGE), (model.b, IMAGE), (model.c, SEQUENCE)):
        layer.build((None, *shape))
    model.built = True
    assert stored_roles(save(model, tmp_path / "m.weights.h5")) == live_roles(model)


def test_a_router_is_left_alone(tmp_path):
    model = image_model(layers.Dense(4, name="moe_router"))
    assert live_roles(model)["moe_router/kernel"] == ("router", None)
    assert stored_roles(save(model, tmp_path / "m.keras")) == live_roles(model)
