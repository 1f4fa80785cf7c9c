import shutil

import keras
import numpy as np
import pytest
import tensorflow as tf

from pruner import compute_mask, prune_checkpoint, prune_model
from pruner.errors import PrunerError
from pruner.formats import open_checkpoint
from tests.pruner.full_disk import disk_full_after
from tests.pruner.keras_models import (
    FEATURES,
    RECIPE,
    assert_same_model,
    assert_same_values,
    live_roles,
    network,
    stack,
    stored_roles,
    trained_with_averages,
)

VALUES = np.random.default_rng(0).normal(size=(8, 8)).astype("float32")
v1 = tf.compat.v1


def masked(values, by=VALUES):
    return np.where(compute_mask(by, sparsity=0.5, block=(2, 2)), values, np.zeros_like(values))


def stored(prefix, name):
    return tf.train.load_variable(str(prefix), f"{name}/.ATTRIBUTES/VARIABLE_VALUE")


def save_matrix(folder, **others):
    return tf.train.Checkpoint(w=tf.Variable(VALUES), **others).save(str(folder / "ckpt"))


@pytest.mark.slow
@pytest.mark.parametrize("build", [network, stack])
def test_weights_stored_under_the_optimizer_are_pruned_with_their_averages(build, tmp_path):
    model = trained_with_averages(build())
    prefix = tf.train.Checkpoint(model=model).write(str(tmp_path / "dense"))
    assert any("optimizer/_trainable_variables" in k for k, _ in tf.train.list_variables(prefix))
    roles = {name: role for name, role in stored_roles(prefix).items() if role[0] != "optimizer"}
    assert roles == live_roles(model) | {"_CHECKPOINTABLE_OBJECT_GRAPH": ("other", None)}

    prune_checkpoint(prefix, tmp_path / "pruned", RECIPE)
    prune_model(model, RECIPE)
    loaded = trained_with_averages(build())
    tf.train.Checkpoint(model=loaded).read(str(tmp_path / "pruned")).assert_consumed()
    assert_same_model(loaded, model)
    assert_same_values(loaded.optimizer.variables, model.optimizer.variables)


@pytest.mark.slow
def test_a_saved_model_predicts_as_the_pruned_model_and_has_its_own_fingerprint(tmp_path):
    model, dense, pruned = network(), tmp_path / "dense", tmp_path / "pruned"
    model.export(dense, verbose=False)
    (dense / "assets/words.txt").write_text("a b")
    assert stored_roles(dense).items() > live_roles(model).items()
    prune_checkpoint(dense, pruned, RECIPE)
    prune_model(model, RECIPE)
    loaded = tf.saved_model.load(str(pruned))
    np.testing.assert_allclose(loaded.serve(FEATURES), model(FEATURES), rtol=1e-4, atol=1e-4)
    for name in ("saved_model.pb", "assets/words.txt"):
        assert (pruned / name).read_bytes() == (dense / name).read_bytes()

    old, new = (tf.saved_model.experimental.read_fingerprint(str(p)) for p in (dense, pruned))
    assert new.checkpoint_hash != old.checkpoint_hash
    assert new.saved_model_checksum == old.saved_model_checksum


def test_an_export_that_stores_each_weight_twice(tmp_path):
    """As Keras 3.3 to 3.12 do. Two layers share a name, and the second list has another order."""
    first, second = VALUES, VALUES.T
    root = tf.Module()
    root.variables_ = [tf.Variable(v, name="dense/kernel") for v in (first, second)]
    root._all_variables = [tf.Variable(v, name="dense/kernel") for v in (second, first)]
    tf.saved_model.save(root, str(tmp_path / "a"))
    with open_checkpoint(tmp_path / "a") as checkpoint:
        followed = [info.follows for info in checkpoint.tensors if info.follows]
    assert followed == ["dense/kernel_1", "dense/kernel"]
    prune_checkpoint(tmp_path / "a", tmp_path / "b", RECIPE)
    loaded = tf.saved_model.load(str(tmp_path / "b"))
    np.testing.assert_array_equal(loaded.variables_, [masked(v, v) for v in (first, second)])
    np.testing.assert_array_equal(loaded._all_variables, loaded.variables_[::-1])


def test_a_tf1_checkpoint_with_slots_averages_and_partitions(tmp_path):
    with tf.Graph().as_default() as graph, v1.Session() as session:
        weights = v1.get_variable("dense/kernel", initializer=VALUES)
        split = v1.get_variable(
            "split/weights",
            (8, 8),
            initializer=v1.random_normal_initializer(seed=0),
            partitioner=v1.fixed_size_partitioner(2),
        )
        step = v1.train.AdamOptimizer(0.1).minimize(tf.reduce_sum(weights**2))
        v1.train.ExponentialMovingAverage(0.9).apply([weights])
        session.run(v1.global_variables_initializer())
        session.run(step)
        variables = {v.op.name: v for v in v1.global_variables() if "part_" not in v.name}
        variables["split"] = tf.convert_to_tensor(split)
        expected = session.run(variables)
        saver = v1.train.Saver()
        prefix = saver.save(session, str(tmp_path / "dense/model.ckpt"))

    prune_checkpoint(prefix, tmp_path / "pruned/model.ckpt", RECIPE)
    with v1.Session(graph=graph) as session:
        saver.restore(session, tf.train.latest_checkpoint(tmp_path / "pruned"))
        actual = session.run(variables)

    for name in ("dense/kernel/ExponentialMovingAverage", "dense/kernel"):
        expected[name] = masked(expected[name], by=expected["dense/kernel"])
    expected["split"] = masked(expected["split"], by=expected["split"])
    np.testing.assert_equal(actual, expected)
    graphs = {(tmp_path / name / "model.ckpt.meta").read_bytes() for name in ("dense", "pruned")}
    assert len(graphs) == 1


def stateful_keras_model():
    model = keras.Sequential(
        [keras.Input((2, 8), batch_size=4), keras.layers.GRU(8, stateful=True)]
    )
    model(np.random.default_rng(0).normal(size=(4, 2, 8)))
    return model, model.layers[0].states[0].numpy()


def stateful_module():
    """As Keras 2 holds a state: a variable with no name, in a list called `states`."""
    module = tf.Module()
    module.kernel = tf.Variable(VALUES, name="gru/kernel")
    module.states = [tf.Variable(VALUES[:4], name="gru/Variable", trainable=False)]
    return module, VALUES[:4]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("build", "save"),
    [
        (stateful_keras_model, lambda model, path: model.export(path, verbose=False)),
        (stateful_keras_model, lambda model, path: tf.train.Checkpoint(model=model).write(path)),
        (stateful_module, tf.saved_model.save),
    ],
)
def test_the_state_of_a_recurrent_layer_is_left_alone(build, save, tmp_path):
    model, state = build()
    save(model, str(tmp_path / "dense"))
    report = prune_checkpoint(tmp_path / "dense", tmp_path / "pruned", RECIPE)
    with open_checkpoint(tmp_path / "pruned") as pruned:
        [info] = [info for info in pruned.tensors if info.shape == state.shape]
        np.testing.assert_array_equal(pruned.read(info.name), state)
    assert info.role == "buffer"
    assert any(tensor.block for tensor in report.tensors)


def test_slots_of_an_object_checkpoint_are_left_alone(tmp_path):
    weights, optimizer = tf.Variable(VALUES), v1.train.MomentumOptimizer(0.0, 0.9)
    optimizer.apply_gradients([(tf.ones((8, 8)), weights)])
    prefix = tf.train.Checkpoint(w=weights, sgd=optimizer).write(str(tmp_path / "a"))
    prune_checkpoint(prefix, tmp_path / "b", RECIPE)
    np.testing.assert_array_equal(stored(tmp_path / "b", "w"), masked(VALUES))
    assert stored(tmp_path / "b", "w/.OPTIMIZER_SLOT/sgd/momentum").all()


def test_iterator_state_and_every_float_type_pass_through_many_shards(tmp_path, monkeypatch):
    monkeypatch.setattr("pruner.formats.tensorflow.bundle.SHARD_BYTES", 300)

    def state():
        dtypes = ("float16", "bfloat16", "float64")
        weights = {dtype: tf.Variable(tf.cast(VALUES, dtype)) for dtype in dtypes}
        return tf.train.Checkpoint(layers=weights, batches=iter(tf.data.Dataset.range(5)))

    dense, loaded = state(), state()
    next(dense.batches)
    prune_checkpoint(dense.write(str(tmp_path / "a")), tmp_path / "b", RECIPE)
    loaded.read(str(tmp_path / "b")).assert_consumed()
    assert next(loaded.batches) == 1
    for dtype, variable in dense.layers.items():
        values = variable.numpy()
        assert loaded.layers[dtype].numpy().tobytes() == masked(values, values).tobytes()
    assert len(list(tmp_path.glob("b.data-*"))) > 1


def test_a_copied_folder_gives_its_own_latest_checkpoint(tmp_path):
    original, copy, pruned = tmp_path / "original", tmp_path / "copy", tmp_path / "pruned"
    checkpoint = tf.train.Checkpoint(w=tf.Variable(VALUES.T))
    checkpoint.save(str(original / "ckpt"))
    checkpoint.w.assign(VALUES)
    v1.train.update_checkpoint_state(str(original), checkpoint.save(str(original / "ckpt")))
    (original / "vocab.txt").write_text("a b")
    original.rename(copy)
    assert str(original) in (copy / "checkpoint").read_text()

    prune_checkpoint(copy, pruned, RECIPE)
    assert tf.train.latest_checkpoint(pruned) == str(pruned / "ckpt-2")
    np.testing.assert_array_equal(stored(pruned, "w"), masked(VALUES))
    assert {path.stem for path in pruned.iterdir()} == {"checkpoint", "ckpt-2", "vocab"}


def test_a_copy_beside_the_input_leaves_the_state_file_alone(tmp_path):
    prefix = save_matrix(tmp_path)
    prune_checkpoint(f"{prefix}.index", tmp_path / "pruned.index", RECIPE)
    np.testing.assert_array_equal(stored(tmp_path / "pruned", "w"), masked(VALUES))
    assert tf.train.latest_checkpoint(tmp_path) == prefix


def assert_refused(source, output, message):
    with pytest.raises(PrunerError, match=message):
        prune_checkpoint(source, output / "pruned", RECIPE, force=True)
    assert not output.exists()


def test_the_input_is_never_the_output(tmp_path):
    prefix = save_matrix(tmp_path)
    with pytest.raises(PrunerError, match="would replace the input"):
        prune_checkpoint(prefix, prefix, RECIPE, force=True)
    np.testing.assert_array_equal(stored(prefix, "w"), VALUES)


@pytest.mark.parametrize("part", ["index", "data-00000-of-00001"])
@pytest.mark.parametrize(
    "damage",
    [lambda data: b"", lambda data: data[:-9], lambda data: data[:20] + b"????" + data[24:]],
    ids=["empty", "truncated", "overwritten"],
)
def test_a_damaged_checkpoint_is_refused(part, damage, tmp_path):
    prefix = save_matrix(tmp_path)
    path = tmp_path / f"ckpt-1.{part}"
    path.write_bytes(damage(path.read_bytes()))
    assert_refused(prefix, tmp_path / "out", "truncated")


def test_a_folder_must_say_which_checkpoint_is_meant(tmp_path):
    folder = tmp_path / "run"
    save_matrix(folder)
    shutil.copy(folder / "ckpt-1.index", folder / "best.index")
    (folder / "checkpoint").write_text('model_checkpoint_path: "../elsewhere"')
    assert_refused(folder, tmp_path / "out", "not in its folder")
    (folder / "checkpoint").write_text("{")
    assert_refused(folder, tmp_path / "out", "damaged")
    (folder / "checkpoint").unlink()
    assert_refused(folder, tmp_path / "out", "name one: best, ckpt-1")


def test_a_frozen_saved_model_is_refused(tmp_path):
    (tmp_path / "frozen").mkdir()
    (tmp_path / "frozen/saved_model.pb").touch()
    assert_refused(tmp_path / "frozen", tmp_path / "out", "frozen into the graph")


def test_a_full_disk_leaves_nothing(tmp_path):
    prefix = save_matrix(tmp_path, large=tf.Variable(tf.ones(100_000)))
    with disk_full_after(200_000):
        assert_refused(prefix, tmp_path / "out", "was not written")
