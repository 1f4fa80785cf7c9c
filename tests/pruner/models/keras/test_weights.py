import keras
import numpy as np
import pytest
from keras import layers

from pruner.errors import PrunerError
from pruner.formats import open_checkpoint
from pruner.models.keras.weights import model_weights
from tests.pruner import keras_models
from tests.pruner.keras_models import FEATURES, live_roles, stored_roles


@pytest.fixture(scope="module")
def zoo():
    return keras_models.zoo()


def test_names_roles_and_layouts(zoo):
    expected = {
        "words/embeddings": ("embedding", "io"),
        "attention/query/kernel": ("kernel", "ioo"),
        "attention/query/bias": ("bias", None),
        "attention/attention_output/kernel": ("kernel", "iio"),
        "grouped_attention/key/kernel": ("kernel", "ioo"),
        "reversed/kernel": ("kernel", "oi"),
        "conv1d/kernel": ("kernel", "sio"),
        "grouped/kernel": ("kernel", "ssio"),
        "conv3d/kernel": ("kernel", "sssio"),
        "transposed/kernel": ("kernel", "ssoi"),
        "upsample/kernel": ("kernel", "soi"),
        "depthwise/kernel": ("depthwise", "ssio"),
        "separable/depthwise_kernel": ("depthwise", "ssio"),
        "separable/pointwise_kernel": ("kernel", "ssio"),
        "both/backward_gru/gru_cell/recurrent_kernel": ("kernel", "io"),
        "both/forward_gru/gru_cell/bias": ("bias", None),
        "conv_lstm/conv_lstm_cell/recurrent_kernel": ("kernel", "sio"),
        "each/step/kernel": ("kernel", "io"),
        "nested/tail/kernel": ("kernel", "io"),
        "layer_norm/gamma": ("norm", None),
        "rms/scale": ("norm", None),
        "batch_norm/beta": ("norm", None),
        "batch_norm/moving_mean": ("buffer", None),
        "prelu/alpha": ("other", None),
        "affine/kernel": ("kernel", "io"),
        "affine/bias": ("bias", None),
    }
    roles = live_roles(zoo)
    assert {name: roles.get(name) for name in expected} == expected


def test_each_weight_is_listed_once_with_its_layer(zoo):
    weights = model_weights(zoo)
    assert [id(w.variable) for w in weights] == [id(v) for v in zoo.weights]
    assert len({w.info.name for w in weights}) == len(weights)
    assert all(w.layer.name == w.info.name.split("/")[-2] for w in weights)
    assert {w.layer.name for w in weights if w.info.assumed} == {"affine"}


@pytest.mark.slow
@pytest.mark.parametrize("file", ["m.keras", "m.weights.h5"])
def test_files_agree_with_the_live_model(zoo, file, tmp_path):
    path = tmp_path / file
    for model in (zoo, keras_models.stack(), keras_models.subclassed()):
        (model.save if file == "m.keras" else model.save_weights)(path)
        assert stored_roles(path) == live_roles(model)
        with open_checkpoint(path) as checkpoint:
            for weight in model_weights(model):
                np.testing.assert_array_equal(checkpoint.read(weight.info.name), weight.variable)


def test_a_legacy_file_agrees_with_the_live_model(zoo, tmp_path):
    zoo.save(tmp_path / "m.h5")
    assert stored_roles(tmp_path / "m.h5").items() >= live_roles(zoo).items()


@pytest.mark.parametrize(
    ("equation", "shape", "expected"),
    [
        ("abc,cd->abd", (6, 4), ("kernel", "io")),
        ("abc,dce->abde", (6, 2, 4), ("kernel", "oio")),
        ("abc,bcd->abd", (6, 4), ("kernel", "sio")),
        ("...c,cde->...de", (2, 4), ("kernel", "ioo")),
        ("abc,bc->abc", (6, 8), ("other", None)),
    ],
)
def test_an_equation_gives_the_layout(equation, shape, expected):
    model = keras.Sequential([keras.Input((6, 8)), layers.EinsumDense(equation, shape, name="e")])
    assert live_roles(model) == {"e/kernel": expected}


def test_a_custom_weight_named_as_no_kernel_is_left_alone():
    class Offsets(keras.Layer):
        def build(self, shape):
            self.table = self.add_weight(shape=shape[1:], name="pos_embedding")

        def call(self, x):
            return x + self.table

    model = keras.Sequential([keras.Input((6, 8)), Offsets(name="add")])
    assert live_roles(model) == {"add/pos_embedding": ("other", None)}


def test_lora_adapters_are_not_kernels():
    model = keras_models.stack()
    model.layers[0].enable_lora(2)
    roles = live_roles(model)
    assert roles["first/kernel"] == ("kernel", "io")
    assert roles["first/lora_kernel_a"] == roles["first/lora_kernel_b"] == ("other", None)


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["int8", "int4", "float8"])
@pytest.mark.parametrize("use_bias", [True, False])
def test_quantised_layers_keep_their_names_in_a_file(mode, use_bias, tmp_path):
    model = keras.Sequential([keras.Input((8,)), layers.Dense(4, use_bias=use_bias, name="d")])
    model.quantize(mode)
    model.save_weights(tmp_path / "m.weights.h5")
    # Keras 3.15 had another name for one weight, and files store no names.
    roles = {n.replace("kernel_zero", "zero_point"): r for n, r in live_roles(model).items()}
    assert stored_roles(tmp_path / "m.weights.h5") == roles
    assert [name for name, (role, _) in roles.items() if role == "kernel"] == ["d/kernel"]


def test_a_tied_weight_belongs_to_the_built_in_layer(tmp_path):
    class Decoder(keras.Layer):
        def __init__(self, table):
            super().__init__(name="decoder")
            self.table = table

    model = keras.Model()
    model.parts = [layers.Embedding(20, 8, name="words")]
    model.parts[0].build()
    model.decoder = Decoder(model.parts[0].embeddings)
    model.built = True
    assert live_roles(model) == {"words/embeddings": ("embedding", "io")}

    model.save_weights(tmp_path / "m.weights.h5")
    with open_checkpoint(tmp_path / "m.weights.h5") as checkpoint:
        assert {info.follows for info in checkpoint.tensors} == {None, "words/embeddings"}


def test_an_unbuilt_model_is_refused():
    for model in (keras.Sequential([layers.Dense(2)]), keras_models.Subclassed()):
        with pytest.raises(PrunerError, match="not built"):
            model_weights(model)


def test_a_model_that_only_calls_its_parts_counts_as_built():
    model = keras.Model()
    model.generator = keras_models.stack()
    model.generator(FEATURES)
    assert "top/first/kernel" in live_roles(model)
