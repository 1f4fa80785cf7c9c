import json
import subprocess
import sys
import warnings
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import pruner
from benchmarks import block_sparse_architectures as architectures
from pruner import PrunerError, PruningWarning
from pruner.inference.block_sparse import gain
from pruner.inference.block_sparse.base import BlockSparseLayer
from tests.pruner.inference.sparse_models import dense_model, random_input, sparsify

ROOT = Path(__file__).parents[4]
TOKENS = np.array([[3, 1, 4, 1, 5, 9], [2, 7, 0, 6, 0, 0]], np.int32)
pytestmark = [
    pytest.mark.filterwarnings("ignore::pruner.PruningWarning"),
    pytest.mark.filterwarnings("ignore:.*does not support masking"),
]


@pytest.fixture
def every_layer_gains(monkeypatch):
    """Stands in for the clock. The result lists the dense layers that were timed, with shapes."""
    timed = []

    def time_layers(dense, sparse, shapes):
        timed.append((dense.name, shapes))
        return gain.Timing(dense=(2, 2), sparse=(1, 1))

    monkeypatch.setattr(gain, "time_layers", time_layers)
    return timed


def pruned(model, x=None):
    if x is not None:
        model(x)
    pruner.prune_model(model, pruner.Recipe(sparsity=0.75, block=(4, 4)))
    for weight in model.weights:
        if weight.name == "bias":
            weight.assign(random_input(*weight.shape))
    return model


def assert_close(actual, expected):
    for new, old in zip(keras.tree.flatten(actual), keras.tree.flatten(expected), strict=True):
        assert np.any(old)
        np.testing.assert_allclose(new, old, rtol=1e-3, atol=1e-4 * np.abs(old).max())


def sparse_count(model):
    return sum(isinstance(layer, BlockSparseLayer) for layer in model._flatten_layers())


def reloaded(model, folder, *classes):
    model.save(folder / "model.keras")
    known = {kind.__name__: kind for kind in classes}
    return keras.saving.load_model(folder / "model.keras", custom_objects=known)


def convert_and_reload(model, x, count, folder, *classes):
    fast = pruner.to_block_sparse(model, x)
    loaded = reloaded(fast, folder, *classes)
    for each in (fast, loaded):
        assert sparse_count(each) == count
        assert_close(each(x), model(x))
    assert loaded.count_params() == fast.count_params() < model.count_params()
    assert sparse_count(model) == 0
    return fast, loaded


@pytest.mark.slow
def test_a_masked_causal_decoder_saves_loads_exports_and_takes_any_length(
    every_layer_gains, tmp_path
):
    model = pruned(architectures.decoder(width=16, depth=2, heads=2, vocabulary=32))
    config, weights = json.dumps(model.get_config()), model.get_weights()
    fast, loaded = convert_and_reload(model, TOKENS, 13, tmp_path)

    assert json.dumps(model.get_config()) == config
    np.testing.assert_equal(model.get_weights(), weights)
    assert isinstance(fast.get_layer("layer_0"), architectures.TransformerLayer)
    assert "layer_1/attention/query" in fast.block_sparse_report.converted
    np.testing.assert_array_equal(loaded(TOKENS)._keras_mask, TOKENS != 0)
    assert len(every_layer_gains) < 13

    fast.export(str(tmp_path / "saved"), verbose=False)
    served = tf.saved_model.load(tmp_path / "saved")
    assert not any("kernel" in variable.name for variable in served.variables)
    for tokens in (TOKENS[:1, :3], np.tile(TOKENS, (40, 30))):
        assert_close(served.serve(tokens), model(tokens))
    assert_close(tf.function(loaded, jit_compile=True)(TOKENS), model(TOKENS))
    assert_close(reloaded(loaded, tmp_path)(TOKENS), model(TOKENS))


@pytest.mark.slow
def test_a_vit_gives_the_same_outputs(every_layer_gains, tmp_path):
    model = pruned(architectures.vit(width=16, depth=1, heads=2, size=8, patch=4))
    fast, _ = convert_and_reload(model, random_input(2, 8, 8, 3), 7, tmp_path)
    assert fast.block_sparse_report.passed_over == {"patches": "its window is larger than 1×1"}


@pytest.mark.slow
def test_a_mobilenet_gives_the_same_outputs(every_layer_gains):
    whole = architectures.mobilenet(alpha=0.25, size=32)
    model = sparsify(
        keras.Model(whole.input, whole.get_layer("conv_pw_4_relu").output), (4, 4), 0.7
    )
    x = random_input(2, 32, 32, 3)
    fast = pruner.to_block_sparse(model, x)
    assert fast.block_sparse_report.converted == [f"conv_pw_{number}" for number in (1, 2, 3, 4)]
    assert_close(fast(x), model(x))


class Inner(keras.Layer):
    """It cannot be saved by itself, and makes its sublayer only when it is built."""

    def __init__(self, function):
        super().__init__()
        self.function = function

    def build(self, shape):
        self.scale = self.add_weight(shape=shape[-1:], initializer="random_normal")
        self.dense = layers.Dense(shape[-1])

    def call(self, x):
        return self.function(self.dense(x)) * self.scale


class Tangled(keras.Layer):
    """Holds layers in many ways, has no `build` and no `get_config`, and reads a kernel."""

    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.attention = layers.GroupQueryAttention(4, 4, 2)
        self.parts = {"pair": (Inner(keras.ops.sin), [layers.EinsumDense("...a,ab->...b", 16)])}
        self.mlp = keras.Sequential([layers.Dense(16, "tanh"), layers.Dropout(0.1)])
        self.first = self.alias = first = layers.Dense(16)
        self.closure = lambda x: first(x) + self.alias(-2 * x)
        self.method = self._rest

    def _rest(self, x):
        inner, (einsum,) = self.parts["pair"]
        return self.mlp(einsum(inner(self.attention(x, x))))

    def call(self, x):
        return self.method(self.closure(x)) @ keras.ops.transpose(self.first.kernel)


class Subclassed(keras.Model):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.body = Tangled()
        self.head = layers.TimeDistributed(layers.Dense(16))

    def call(self, x):
        return {"y": self.head(self.body(x))}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:`build\\(\\)` was called")
def test_layers_are_reached_however_a_subclassed_model_holds_them(every_layer_gains, tmp_path):
    x = random_input(2, 3, 16)
    model = pruned(Subclassed(), x)
    expected = model.predict(x, verbose=0)
    fast, _ = convert_and_reload(model, x, 9, tmp_path, Subclassed)
    assert isinstance(fast, Subclassed)

    for weight in model.weights:
        if weight.name == "kernel":  # Nothing in the result may still run a dense layer.
            weight.assign(0 * weight)
    assert_close(fast.predict(x, verbose=0), expected)
    tf.train.Checkpoint(fast).write(tmp_path / "checkpoint")
    stored = tf.train.list_variables(str(tmp_path / "checkpoint"))
    assert [16, 16] not in [shape for _, shape in stored]


class Backbone(keras.Model):
    """A functional model with a constructor of its own, as in KerasHub."""

    def __init__(self, width=16, **kwargs):
        attention = layers.MultiHeadAttention(2, 8, use_bias=False)
        inputs = keras.Input((None, width))
        super().__init__(inputs, layers.Dense(width)(attention(inputs, inputs)), **kwargs)
        self.width, self.attention = width, attention

    def get_config(self):
        return {"width": self.width, "name": self.name}


@pytest.mark.slow
def test_a_shared_backbone_and_its_parts_can_be_reused(every_layer_gains, tmp_path):
    backbone, inputs, x = Backbone(), keras.Input((3, 16)), random_input(2, 3, 16)
    model = pruned(keras.Model(inputs, backbone(backbone(inputs))))
    fast, _ = convert_and_reload(model, x, 5, tmp_path, Backbone)

    attention = keras.Model(inputs, fast.layers[1].attention(inputs, inputs))
    assert_close(reloaded(attention, tmp_path)(x), backbone.attention(x, x))
    clone = keras.models.clone_model(fast)
    clone.set_weights(fast.get_weights())
    assert_close(clone(x), model(x))


@pytest.mark.slow
def test_a_trained_model_can_be_evaluated_and_trained_further(every_layer_gains, tmp_path):
    model, x = architectures.encoder(width=16, depth=1, heads=2), random_input(4, 3, 16)
    model.compile("adam", "mse", metrics=["mae"])
    model.fit(x, x, verbose=0)
    fast = pruner.to_block_sparse(pruned(model), x)
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        loaded = reloaded(fast, tmp_path)
    score = loaded.evaluate(x, x, verbose=0)
    assert_close(score, model.evaluate(x, x, verbose=0))
    assert fast.optimizer is not model.optimizer
    fast.fit(x, x, epochs=3, verbose=0)
    assert fast.evaluate(x, x, verbose=0)[0] < score[0]


@pytest.mark.slow
def test_one_import_lets_a_new_process_load_every_kind(every_layer_gains, tmp_path):
    inputs, x = keras.Input((3, 16)), random_input(2, 3, 16)
    hidden = layers.Conv1D(16, 1)(layers.MultiHeadAttention(2, 8)(inputs, inputs))
    model = pruned(keras.Model(inputs, hidden))
    pruner.to_block_sparse(model, x).save(tmp_path / "fast.keras")
    np.save(tmp_path / "x.npy", x)
    code = (
        "import sys, keras, numpy; from pruner import BlockSparseDense; folder = sys.argv[1]; "
        "model = keras.saving.load_model(folder + '/fast.keras'); "
        "numpy.save(folder + '/y.npy', model(numpy.load(folder + '/x.npy')))"
    )
    subprocess.run([sys.executable, "-c", code, tmp_path], check=True, cwd=ROOT)
    assert_close(np.load(tmp_path / "y.npy"), model(x))


@pytest.mark.slow
def test_without_samples_size_and_sparsity_decide(tmp_path):
    def part(name, units, block, sparsity=0.9):
        parts = [keras.Input((1024,)), layers.Dense(units, "tanh", name="dense")]
        return sparsify(keras.Sequential(parts, name=name), block, sparsity)

    shared = part("shared", 1024, (32, 32))
    others = [
        part("narrow", 1024, (32, 4)),
        part("half", 1024, (32, 32), 0.5),
        part("small", 64, (32, 32)),
    ]
    inputs = keras.Input((1024,), name="x")
    hidden = shared(shared(inputs))
    model = keras.Model({"x": inputs}, {other.name: other(hidden) for other in others})

    with pytest.warns(PruningWarning, match="narrow/dense: its blocks span fewer than 16 outputs"):
        fast = pruner.to_block_sparse(model)
    assert fast.block_sparse_report.converted == ["shared/dense"]
    assert "zero blocks" in fast.block_sparse_report.passed_over["half/dense"]
    assert "weights" in fast.block_sparse_report.passed_over["small/dense"]
    assert type(shared.layers[0]) is layers.Dense
    x = {"x": random_input(2, 1024)}
    assert_close(reloaded(fast, tmp_path)(x), model(x))


def test_the_shipped_recipe_converts_to_one_group_and_an_unpruned_head_is_no_surprise():
    model = dense_model(1024, 1024, (1, 1), 0)
    pruner.prune_model(model, pruner.Recipe.from_yaml(ROOT / "configs/block-sparse-dense.yaml"))
    model.add(layers.Dense(10, name="head"))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        fast = pruner.to_block_sparse(model)
    config = fast.layers[0].get_config()
    assert (config["block"], config["groups"]) == ([32, 32], [[32, 3]])
    assert fast.block_sparse_report.passed_over == {"head": "it is not pruned"}


@pytest.mark.slow
def test_each_layer_that_is_passed_over_has_its_reason(every_layer_gains):
    class Scaled(layers.Dense):
        pass

    class Odd(keras.Model):
        def __init__(self):
            super().__init__(name="odd")
            self.used = [
                Scaled(16, name="scaled"),
                layers.Dense(16, name="int8"),
                layers.Conv1D(16, 1, groups=2, name="grouped"),
                layers.EinsumDense("abc,bcd->abd", (3, 16), name="experts"),
                layers.SpectralNormalization(layers.Dense(16, name="tied"), name="norm"),
                layers.SeparableConv1D(16, 1, name="separable"),
            ]
            self.unused = layers.Dense(16, name="unused")
            self.unused.build((None, 16))

        def call(self, x):
            return sum(layer(x) for layer in self.used)

    model, x = Odd(), random_input(2, 3, 16)
    model(x)
    sparsify(model, (4, 4), 0.7).used[1].quantize("int8")
    with pytest.warns(PruningWarning, match=r"(?s)no layer was converted.*block: \[32, 32\]"):
        fast = pruner.to_block_sparse(model, x)
    assert fast.block_sparse_report.passed_over == {
        "scaled": "Scaled is a subclass, which may compute something else",
        "int8": "it is quantized",
        "grouped": "it is a grouped convolution",
        "experts": "its equation abc,bcd->abd is not a product with one matrix",
        "norm": "SpectralNormalization has no block-sparse form",
        "norm/tied": "it shares a weight with another layer",
        "separable": "SeparableConv1D has no block-sparse form",
        "unused": "the samples do not reach it",
    }
    assert_close(fast(x), model(x))


@pytest.mark.parametrize(
    ("sparse_seconds", "reason"),
    [((3, 1), None), ((4, 1.9), "less than 1.15 times"), ((5, 1), "slower without XLA")],
)
def test_with_samples_only_a_layer_that_gains_is_converted(monkeypatch, sparse_seconds, reason):
    monkeypatch.setattr(gain, "time_layers", lambda *_: gain.Timing((4, 2), sparse_seconds))
    fast = pruner.to_block_sparse(dense_model(16, 16, (4, 4), 0.7, name="a"), random_input(2, 16))
    report = fast.block_sparse_report
    assert report.times_faster == {"a": 2 / min(sparse_seconds)}
    assert sparse_count(fast) == (reason is None)
    assert reason is None or reason in report.passed_over["a"]


def test_layers_are_timed_at_the_batch_of_a_dataset(every_layer_gains):
    x = random_input(20, 5, 16)
    model = keras.Sequential([keras.Input((None, 16)), layers.Dense(16, name="a")])
    pruner.to_block_sparse(pruned(model), tf.data.Dataset.from_tensor_slices((x, x)).batch(7))
    assert every_layer_gains == [("a", [(7, 5, 16)])]


def test_the_real_timer_gives_a_figure():
    fast = pruner.to_block_sparse(dense_model(16, 16, (4, 4), 0.7, name="a"), random_input(2, 16))
    assert fast.block_sparse_report.times_faster["a"] > 0


@pytest.mark.slow
@pytest.mark.parametrize("samples", [None, random_input(2, 512)])
def test_a_model_whose_code_tests_for_dense_layers_is_refused(every_layer_gains, samples):
    class Picky(keras.Layer):
        def build(self, shape):
            self.dense = layers.Dense(512)

        def call(self, x):
            return -self.dense(x) if isinstance(self.dense, layers.Dense) else self.dense(x)

    model = sparsify(keras.Sequential([keras.Input((512,)), Picky()]), (32, 32), 0.95)
    with pytest.raises(PrunerError, match="would give other outputs"):
        pruner.to_block_sparse(model, samples)


@pytest.mark.parametrize(
    ("samples", "message"),
    [
        ("data.npz", "must be one batch"),
        (np.zeros((0, 8)), "at least one sample"),
        (np.zeros((2, 9)), "cannot run on the samples"),
    ],
)
def test_bad_samples_get_one_line(samples, message):
    with pytest.raises(PrunerError, match=message) as error:
        pruner.to_block_sparse(dense_model(8, 8, (4, 4)), samples)
    assert "\n" not in str(error.value)


@pytest.mark.parametrize("model", [Subclassed(), layers.Dense(4), "model.keras"])
def test_what_is_no_built_model_is_refused(model):
    with pytest.raises(PrunerError, match="expected a built Keras model"):
        pruner.to_block_sparse(model)
