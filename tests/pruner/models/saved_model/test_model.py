import itertools
from contextlib import closing

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

from pruner import PrunerError, Recipe, prune_checkpoint
from pruner.data.disk_list import DiskList
from pruner.formats import open_checkpoint
from pruner.models.keras.model import KerasModel
from pruner.models.saved_model.model import open_saved_model


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype("float32")


def save(folder, forward, shape, **weights):
    """A tf.Module whose signature calls `forward(x, module)` in a function of its own."""
    module = tf.Module()
    for name, values in weights.items():
        setattr(module, name, tf.Variable(values))
    inner = tf.function(lambda x: forward(x, module), autograph=False)
    spec = tf.TensorSpec(shape, name="x")
    serve = tf.function(lambda x: inner(x), input_signature=[spec], autograph=False)
    tf.saved_model.save(module, folder, serve)
    return folder


def opened(folder):
    with open_checkpoint(folder) as checkpoint:
        return open_saved_model(folder, checkpoint)


def pass_of(folder, x, kernels):
    batches, model = DiskList(), opened(folder)
    for part in (x[:-2], x[-2:]):
        batches.append(dict.fromkeys(model.input_spec.names, part))
    return closing(model.sequential_pass(kernels, batches))


def observed(folder, x, kernel):
    """A kernel's linear op, and the rows that it multiplies."""
    with pass_of(folder, x, [kernel]) as calibration:
        assert calibration.obstacles == {}
        (ops,) = calibration.order
        rows = [ops[0].form.rows(x) for dense, _ in calibration.observe(ops) for x in dense.inputs]
    return ops[0], np.concatenate(rows, axis=1)


def patches(x, window, strides, rates, margins):
    x = np.pad(x, [(0, 0), *margins, (0, 0)])
    reaches = [(size - 1) * rate + 1 for size, rate in zip(window, rates, strict=True)]
    starts = [
        range(0, n - r + 1, s) for n, r, s in zip(x.shape[1:], reaches, strides, strict=False)
    ]
    return np.stack(
        [
            sample[tuple(map(slice, start, np.add(start, reaches), rates))]
            for sample in x
            for start in itertools.product(*starts)
        ]
    )


def served(folder, x):
    function = tf.saved_model.load(folder).signatures["serving_default"]
    (y,) = function(**dict.fromkeys(function.structured_input_signature[1], x)).values()
    return y.numpy()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("forward", "x_shape", "w_shape", "matrix"),
    [
        (lambda x, m: tf.nn.bias_add(x @ m.w, m.b), (6,), (6, 4), lambda w: w),
        (lambda x, m: tf.matmul(x, m.w, transpose_b=True) + m.b, (6,), (4, 6), np.transpose),
        (lambda x, m: m.b + x @ tf.transpose(m.w), (3, 6), (4, 6), np.transpose),
        (
            lambda x, m: tf.transpose(tf.matmul(m.w, x, transpose_b=True)) + m.b,
            (6,),
            (4, 6),
            np.transpose,
        ),
        (lambda x, m: tf.tensordot(x, m.w, 1) + m.b, (3, 6), (6, 4), lambda w: w),
        (
            lambda x, m: tf.tensordot(x, m.w, [[2, 3], [1, 2]]) + m.b,
            (5, 2, 3),
            (4, 2, 3),
            lambda w: w.reshape(4, 6).T,
        ),
        (
            lambda x, m: tf.einsum("...d,hdk->...hk", x, m.w) + tf.reshape(m.b, [2, 2]),
            (3, 6),
            (2, 6, 2),
            lambda w: w.transpose(1, 0, 2).reshape(6, 4),
        ),
    ],
)
def test_projections(tmp_path, forward, x_shape, w_shape, matrix):
    x, w = normal(7, *x_shape), normal(*w_shape)
    op, rows = observed(save(tmp_path, forward, (None, *x_shape), w=w, b=normal(4)), x, "w")
    assert op.bias == "b"
    np.testing.assert_array_equal(rows[0], x.reshape(-1, 6))
    np.testing.assert_array_equal(op.form.matrices(tf.constant(w))[0], matrix(w))


def test_a_kernel_for_each_position(tmp_path):
    x, w = normal(7, 3, 2, 6), normal(3, 6, 4)
    op, rows = observed(save(tmp_path, lambda x, m: x @ m.w, (None, 3, 2, 6), w=w), x, "w")
    np.testing.assert_array_equal(rows, x.transpose(1, 0, 2, 3).reshape(3, -1, 6))
    np.testing.assert_array_equal(op.form.matrices(tf.constant(w)), w)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("layer", "size", "margins"),
    [
        (lambda: layers.Conv1D(4, 3, strides=2), (9,), [(0, 0)]),
        (lambda: layers.Conv1D(4, 3, dilation_rate=2, padding="causal"), (9,), [(4, 0)]),
        (lambda: layers.Conv2D(4, 3, strides=2, padding="same"), (6, 7), [(0, 1), (1, 1)]),
        (
            lambda: layers.Conv2D(4, 3, dilation_rate=(2, 3), padding="same"),
            (7, 8),
            [(2, 2), (3, 3)],
        ),
        (lambda: layers.Conv2D(4, 2, groups=2), (4, 5), [(0, 0)] * 2),
        (lambda: layers.Conv3D(4, 2, strides=(1, 2, 1), groups=2), (3, 4, 3), [(0, 0)] * 3),
        (lambda: layers.Conv3D(4, 2, dilation_rate=2), (5, 4, 3), [(0, 0)] * 3),
    ],
)
def test_convolutions_of_a_keras_export(tmp_path, layer, size, margins):
    x, layer = normal(5, *size, 4), layer()
    model = keras.Sequential([keras.Input((*[None] * len(size), 4)), layer])
    model.export(str(tmp_path), verbose=False)
    op, rows = observed(tmp_path, x, f"{layer.name}/kernel")
    assert op.bias == f"{layer.name}/bias"
    expected = patches(x, layer.kernel_size, layer.strides, layer.dilation_rate, margins)
    groups = np.split(expected, layer.groups, axis=-1)
    np.testing.assert_array_equal(rows, [group.reshape(len(group), -1) for group in groups])
    products = rows @ op.form.matrices(tf.constant(layer.kernel.numpy())).numpy()
    np.testing.assert_allclose(np.hstack(products), np.reshape(model(x), (-1, 4)), atol=1e-5)


def test_a_residual_sum_in_the_dense_and_the_pruned_model(tmp_path):
    def forward(x, m):
        h = tf.nn.relu(x @ m.first)
        return tf.add_n([h, tf.tanh(h) @ m.second + m.bias])

    x, first = normal(7, 6), normal(6, 4)
    save(tmp_path, forward, (None, 6), first=first, second=normal(4, 4), bias=normal(4))
    with pass_of(tmp_path, x, ["second", "first"]) as calibration:
        assert [ops[0].kernel for ops in calibration.order] == ["first", "second"]
        list(calibration.observe(calibration.order[0]))
        calibration.substitute("first", np.triu(first))
        batches = list(calibration.observe(calibration.order[1]))
    for inputs, kernel in zip(zip(*batches, strict=True), (first, np.triu(first)), strict=True):
        h = np.maximum(x @ kernel, 0)
        np.testing.assert_allclose(np.vstack([batch.skip for batch in inputs]), h, atol=1e-5)
        np.testing.assert_allclose(np.vstack([s.inputs[0] for s in inputs]), np.tanh(h), atol=1e-5)


def test_anything_else_is_an_obstacle_or_no_bias(tmp_path):
    def forward(x, m):
        x = tf.while_loop(lambda _: True, lambda x: [x @ m.looped], [x], maximum_iterations=2)[0]
        x = x @ (2 * m.scaled) @ m.tied @ tf.transpose(m.tied) @ (m.left @ m.right)
        x = x @ tf.reshape(m.folded, [4, 4])
        return tf.nn.relu(x @ m.plain + m.bias) * m.bias

    names = ["looped", "scaled", "tied", "left", "right", "unused", "plain"]
    weights = {name: normal(4, 4, seed=seed) / 2 for seed, name in enumerate(names)}
    weights["folded"], x = normal(2, 8), normal(7, 4)
    save(tmp_path, forward, (None, 4), **weights, bias=normal(4))
    with pass_of(tmp_path, x, weights) as calibration:
        assert [(op.kernel, op.bias) for (op,) in calibration.order] == [("plain", None)]
        assert calibration.obstacles == {
            "looped": "it is used in a loop or a branch",
            "scaled": "it is used by Mul",
            "tied": "it is applied in different ways",
            "left": "it is multiplied by another weight",
            "right": "it is multiplied by another weight",
            "unused": "no sample reaches it",
            "folded": "it is rearranged before it is applied",
        }
    np.testing.assert_allclose(opened(tmp_path).run({"x": x})[0], served(tmp_path, x), atol=1e-5)


@pytest.mark.slow
def test_a_convolutional_model_beats_magnitude_in_tensorflows_own_loader(tmp_path):
    keras.utils.set_random_seed(0)
    inputs = keras.Input((8, 8, 4))
    h = layers.Conv2D(16, 3, padding="same", activation="relu")(inputs)
    h += layers.BatchNormalization()(layers.Conv2D(16, 3, padding="same", dilation_rate=2)(h))
    h = layers.Conv2D(16, 3, strides=2, activation="relu")(h)
    keras.Model(inputs, layers.Dense(8)(h)).export(str(tmp_path / "dense"), verbose=False)
    x = np.cumsum(normal(192, 8, 8, 4), axis=1)
    np.savez(tmp_path / "x.npz", x[:128].astype("float64"))

    def error(name, source, **more):
        recipe = Recipe(sparsity=0.5, block=[4, 4], **more)
        report = prune_checkpoint(source, tmp_path / name, recipe)
        dense, pruned = (served(tmp_path / folder, x[128:]) for folder in ("dense", name))
        return np.linalg.norm(pruned - dense) / np.linalg.norm(dense), report

    plain, _ = error("plain", tmp_path / "dense")
    data = {"data": str(tmp_path / "x.npz")}
    fitted, report = error("fitted", tmp_path / "dense/saved_model.pb", calibration=data)
    assert fitted < 0.6 * plain
    assert [row.method for row in report.tensors if row.method] == ["reconstruct"] * 4
    assert report.comparison.drop == pytest.approx(fitted, rel=0.3)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "mixed_bfloat16"])
def test_a_keras_export_has_the_linear_ops_of_the_live_model(tmp_path, dtype):
    inputs = keras.Input((5,), dtype="int32")
    h = layers.Embedding(9, 8, dtype=dtype)(inputs)
    h += layers.MultiHeadAttention(2, 4, dtype=dtype)(h, h)
    h = layers.Conv1D(4, 2, data_format="channels_first", dtype=dtype)(h)
    model = keras.Model(inputs, layers.Dense(4, dtype=dtype)(layers.GRU(4, name="gru")(h)))
    model.export(str(tmp_path), verbose=False)
    x, live, batches = np.arange(35, dtype="int32").reshape(7, 5) % 9, KerasModel(model), DiskList()
    batches.append(x)
    kernels = [name for name, weight in live.weights.items() if weight.info.role == "kernel"]
    # The export multiplies by this kernel inside its loop, where only a live model can observe it.
    kernels.remove("gru/gru_cell/kernel")

    def summary(calibration):
        inputs = [
            dense for ops in calibration.order for dense, _ in list(calibration.observe(ops))[:1]
        ]
        names = [[(op.kernel, op.bias) for op in ops] for ops in calibration.order]
        return names, calibration.obstacles.keys(), [batch.skip is not None for batch in inputs]

    with (
        pass_of(tmp_path, x, kernels) as saved,
        closing(live.sequential_pass(kernels, batches)) as in_memory,
    ):
        assert [len(ops) for ops in saved.order] == [3, 1, 1, 1]
        assert summary(saved) == summary(in_memory)


def test_a_stored_copy_counts_as_its_weight(tmp_path):
    """Keras 3.3 to 3.12 export each weight twice, and the signature reads the second."""
    w, x, module = normal(6, 4), normal(7, 6), tf.Module()
    module.kernel = tf.Variable(w, name="dense/kernel")
    module._all_variables = [tf.Variable(w, name="dense/kernel")]
    serve = tf.function(lambda x: x @ module._all_variables[0], autograph=False)
    tf.saved_model.save(module, tmp_path, serve.get_concrete_function(tf.TensorSpec([None, 6])))
    np.testing.assert_array_equal(observed(tmp_path, x, "dense/kernel")[1][0], x)
    model = opened(tmp_path)
    changed = model.with_values({"dense/kernel": np.triu(w)})
    np.testing.assert_allclose(changed.run({"x": x})[0], x @ np.triu(w), atol=1e-5)
    np.testing.assert_allclose(model.run({"x": x})[0], x @ w, atol=1e-5)
    assert model.parameters == 24


def test_a_model_from_tensorflow_1(tmp_path):
    v1, w, x = tf.compat.v1, normal(6, 4), normal(7, 6)
    with tf.Graph().as_default(), v1.Session() as session:
        inputs = v1.placeholder(tf.float32, [None, 6])
        outputs = tf.nn.softmax(inputs @ v1.get_variable("kernel", initializer=w))
        session.run(v1.global_variables_initializer())
        v1.saved_model.simple_save(session, str(tmp_path), {"x": inputs}, {"y": outputs})
    np.testing.assert_array_equal(observed(tmp_path, x, "kernel")[1][0], x)
    model = opened(tmp_path)
    assert model.task == "probabilities"
    np.testing.assert_allclose(model.with_values({"kernel": 0 * w}).run({"x": x})[0], 0.25)


def test_outputs_come_in_counting_order_and_misfits_are_explained(tmp_path):
    save(tmp_path, lambda x, m: [x * m.w * n for n in range(12)], (None, 2), w=1.0)
    model = opened(tmp_path)
    assert [y[0, 0] for y in model.run({"x": np.ones((1, 2), "uint8")})] == list(range(12))
    assert model.task == "other"
    with pytest.raises(PrunerError, match=r"\(1, 3\): its signature takes x: float32\(None, 2\)"):
        opened(tmp_path).run({"x": normal(1, 3)})


@pytest.mark.parametrize("size", [1, 3])
def test_a_signature_with_a_fixed_batch_size(tmp_path, size):
    x, w = normal(7, 6), normal(6, 4)
    save(tmp_path, lambda x, m: tf.reshape(x @ m.w, [size, 4]), (size, 6), w=w)
    np.testing.assert_allclose(opened(tmp_path).run({"x": x})[0], x @ w, atol=1e-5)
    np.testing.assert_array_equal(observed(tmp_path, x, "w")[1][0, :7], x)


def test_a_model_with_no_signature(tmp_path):
    tf.saved_model.save(tf.train.Checkpoint(w=tf.Variable(normal(4, 4))), tmp_path)
    with pytest.raises(PrunerError, match="has no signature `serving_default`"):
        opened(tmp_path).run({})
