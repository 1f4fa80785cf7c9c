import types
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import keras
import numpy as np
import pytest
import tensorflow as tf

from pruner import PrunerError, PruningWarning, Recipe, prune_model
from pruner.methods.calibration import collection
from pruner.models.graph import replay
from tests.pruner.methods.samples import correlated, dense, mlp, relative_error, sequential

pytestmark = pytest.mark.slow

X = correlated(40, 5, 8)
HALF = Recipe(sparsity=0.5, block=(2, 2))
WANDA = Recipe(sparsity=0.5, block=(2, 2), method="wanda")


class Block(keras.Layer):
    def __init__(self, **options):
        super().__init__(**options)
        self.attention = keras.layers.MultiHeadAttention(2, 4, dropout=0.5, name="attention")
        self.norm = keras.layers.BatchNormalization()
        self.up, self.down = dense(16, "up", "gelu"), dense(8, "down")

    def call(self, x):
        x += self.attention(x, x, use_causal_mask=True)
        return x + self.down(self.up(self.norm(x)))


class Custom(keras.Model):
    """A model whose `call` is `forward(self, x)`."""

    def __init__(self, forward, **layers):
        super().__init__()
        self.forward = forward
        for name, layer in layers.items():
            setattr(self, name, layer)

    def call(self, x):
        return self.forward(self, x)


def test_a_transformer_is_calibrated_throughout_with_shared_statistics(monkeypatch):
    model = sequential([5, 8], Block(name="first"), Block(name="second"))
    before, steps, advance = model(X), [], replay.GraphReplay.advance
    monkeypatch.setattr(
        replay.GraphReplay, "advance", lambda *args: steps.append(args) or advance(*args)
    )

    report = prune_model(model, HALF, X, X)

    assert [tensor.method for tensor in report.tensors if tensor.block] == ["reconstruct"] * 12
    assert len(steps) == 8, "query, key and value are observed together"
    error = relative_error(model(X), before)
    assert report["second/down/kernel"].error == pytest.approx(error, rel=1e-3)


def test_each_op_runs_once_per_model_and_none_after_the_last_pruned_layer():
    runs = [0] * 5

    def forward(model, x):
        for index, layer in enumerate(model.stack):

            def count(values, index=index):
                runs[index] += 1
                return values

            x = layer(tf.ensure_shape(tf.numpy_function(count, [x], x.dtype), x.shape))
        return x

    model = Custom(forward, stack=[dense(8, f"layer_{n}", "tanh") for n in range(5)])
    model(X)
    runs[:] = [0] * 5
    recipe = Recipe(sparsity=0.5, method="wanda", rules=[{"match": "layer_4/*", "skip": True}])

    prune_model(model, recipe, X[:32])

    assert [count - 2 for count in runs] == [1, 2, 2, 2, 0], "the comparison runs each twice"


def test_layers_after_a_shared_one_see_it_pruned_at_every_call():
    model = Custom(
        lambda m, x: m.head(m.shared(m.middle(m.shared(x)))),
        shared=dense(8, "shared", "tanh"),
        middle=dense(8, "middle", "tanh"),
        head=dense(4, "head", use_bias=False),
    )
    before = model(X)
    report = prune_model(model, WANDA, X, X)
    assert report["shared/kernel"].method == "wanda"
    assert report["head/kernel"].error == pytest.approx(relative_error(model(X), before), rel=1e-3)


@pytest.mark.parametrize("kind", [keras.layers.LSTM, keras.layers.GRU])
def test_a_recurrent_kernel_falls_back_and_the_next_layer_sees_it_pruned(kind):
    model = sequential([5, 8], kind(8, name="rnn"), dense(4, "head", use_bias=False))
    before, cell = model(X), f"rnn/{kind.__name__.lower()}_cell"

    report = prune_model(model, HALF, X, X)

    assert report[f"{cell}/kernel"].method == "reconstruct"
    recurrent = report[f"{cell}/recurrent_kernel"]
    assert (recurrent.method, recurrent.sparsity, recurrent.error) == ("magnitude", 0.5, None)
    assert "by magnitude: a recurrent kernel cannot be calibrated" in str(report)
    assert report["head/kernel"].error == pytest.approx(relative_error(model(X), before), rel=1e-3)


class Doubled(keras.layers.Dense):
    def call(self, x):
        return super().call(2 * x)


@pytest.mark.parametrize(
    ("make", "forward", "reason"),
    [
        (lambda: Doubled(8, name="odd"), lambda m, x: m.odd(x), "Doubled cannot be"),
        (lambda: dense(8, "odd", lora_rank=2), lambda m, x: m.odd(x), "LoRA"),
        (lambda: dense(8, "odd"), lambda m, x: x, "no sample reaches it"),
        (lambda: dense(8, "odd"), lambda m, x: m.odd(x) @ m.odd.kernel, "another layer"),
        (lambda: dense(8, "odd"), lambda m, x: tf.map_fn(m.odd, x), "a loop"),
    ],
)
@pytest.mark.filterwarnings("ignore::pruner.PruningWarning")
def test_a_kernel_whose_use_is_not_plain_falls_back(make, forward, reason):
    model = Custom(lambda m, x: m.head(forward(m, x)), odd=make(), head=dense(4, "head"))
    model.odd.build(X.shape)
    model(X)

    report = prune_model(model, WANDA, X, X)

    assert (report["odd/kernel"].method, report["head/kernel"].method) == ("magnitude", "wanda")
    assert reason in report["odd/kernel"].note


def test_it_warns_if_no_layer_can_be_calibrated(monkeypatch):
    monkeypatch.setattr(collection, "MOST_FEATURES", 15)
    with pytest.warns(PruningWarning, match="no layer can be calibrated"):
        report = prune_model(mlp(), HALF, correlated(8, 16))
    assert "16 inputs are too many" in report["a/kernel"].note


def test_the_model_still_trains_and_holds_nothing_of_the_run():
    model, x = mlp(), correlated(16, 16)
    prune_model(model, WANDA, x)
    assert all("call" not in vars(layer) for layer in model.layers)
    model.compile("sgd", "mse")
    assert np.isfinite(model.train_on_batch(x, x[:, :8]))


@pytest.mark.parametrize("bind", [partial, types.MethodType])
@pytest.mark.parametrize("fails", [False, True])
def test_a_layer_with_a_call_of_its_own_keeps_it_and_falls_back(bind, fails):
    model, x = mlp(), correlated(40, 16)
    first = model.layers[0]
    first.call = call = bind(lambda self, x, **_: keras.layers.Dense.call(self, 2 * x), first)
    if fails:
        with pytest.raises(PrunerError, match="cannot run"):
            prune_model(model, HALF, x[:, :15])
    else:
        report = prune_model(model, HALF, x)
        assert report["a/kernel"].method == "magnitude"
        assert report["b/kernel"].method == "reconstruct"
    assert vars(first)["call"] is call


def test_a_call_that_is_set_on_the_model_or_on_a_layer_without_a_kernel_stays():
    model = Custom(lambda m, x: x, norm=keras.layers.LayerNormalization(), head=dense(4, "head"))
    calls = [lambda x: model.head(model.norm(x)), lambda x: 2 * x]
    model.call, model.norm.call = calls
    model(X)
    assert prune_model(model, HALF, X)["head/kernel"].method == "reconstruct"
    assert [vars(model)["call"], vars(model.norm)["call"]] == calls


@pytest.mark.parametrize(
    "parts",
    [
        lambda x: keras.ops.split(x, 2, -1),
        lambda x: keras.ops.unstack(keras.ops.reshape(x, [-1, 2, 5, 4]), axis=1),
        lambda x: keras.ops.split(x, [4, 6], -1)[::-2],
        lambda x: (lambda top: (keras.ops.cast(top[1], "float32"), top[0]))(keras.ops.top_k(x, 4)),
    ],
    ids=["split", "unstack", "one part unused", "top_k"],
)
def test_an_op_with_several_outputs(parts):
    inputs = keras.Input([5, 8])
    a, b = parts(inputs)
    gate = dense(a.shape[-1], "gate")(b)
    model = keras.Model(inputs, dense(4, "head")(a * gate))
    before = model(X)
    report = prune_model(model, Recipe(sparsity=0.5), X)
    assert report["gate/kernel"].method == report["head/kernel"].method == "reconstruct"
    fitted = np.delete(np.arange(40), np.linspace(0, 39, 5).round().astype(int))
    error = relative_error(model(X[fitted]), before.numpy()[fitted])
    assert report["head/kernel"].error == pytest.approx(error, rel=1e-3)


def by_scatter(expert, x, chosen):
    rows = tf.where(chosen)
    return tf.scatter_nd(rows, expert(tf.gather_nd(x, rows)), tf.shape(x, tf.int64))


def by_partition(expert, x, chosen):
    sides = tf.cast(chosen, tf.int32)
    rest, routed = tf.dynamic_partition(x, sides, 2)
    places = tf.dynamic_partition(tf.range(tf.shape(x)[0]), sides, 2)
    return tf.dynamic_stitch(places, [0 * rest, expert(routed)])


@pytest.mark.parametrize(
    ("route", "rare_rows", "options", "reason"),
    [
        (by_scatter, 0, {}, "no sample reaches it"),
        (by_partition, 0, {"method": "wanda", "allocation": "global"}, "no sample reaches it"),
        (by_scatter, 2, {}, "too few different rows"),
    ],
)
def test_an_expert_that_gets_few_rows_or_none_falls_back_alone(route, rare_rows, options, reason):
    def forward(m, x):
        return m.head(route(m.usual, x, x[:, 0] < 50) + route(m.rare, x, x[:, 0] >= 50))

    model = Custom(forward, usual=dense(8, "usual"), rare=dense(8, "rare"), head=dense(4, "head"))
    x = correlated(80, 8)
    x[1 : 1 + rare_rows, 0] = 60
    model(x)
    report = prune_model(model, Recipe(sparsity=0.5, **options), x)
    assert report["rare/kernel"].method == "magnitude"
    assert reason in report["rare/kernel"].note
    method = options.get("method", "reconstruct")
    assert report["usual/kernel"].method == report["head/kernel"].method == method


def test_two_threads_on_one_model_give_the_result_of_running_in_turn():
    model, x = mlp(), correlated(40, 16)
    dense_weights = model.get_weights()
    in_turn = [prune_model(model, HALF, x)["a/kernel"].method for _ in range(2)]
    expected = model.get_weights()
    model.set_weights(dense_weights)

    with ThreadPoolExecutor(2) as pool:
        reports = list(pool.map(lambda _: prune_model(model, HALF, x), range(2)))

    assert sorted(report["a/kernel"].method for report in reports) == sorted(in_turn)
    for found, wanted in zip(model.get_weights(), expected, strict=True):
        np.testing.assert_array_equal(found, wanted)
    assert all("call" not in vars(layer) for layer in model.layers)
