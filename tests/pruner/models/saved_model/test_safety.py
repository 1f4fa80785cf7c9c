"""Every model here could touch only the test's own folder."""

import numpy as np
import pytest
import tensorflow as tf
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

from pruner import PrunerError, Recipe, prune_checkpoint
from pruner.models.saved_model.model import load_checked

SPEC = tf.TensorSpec([None, 4])


def save(folder, effect=lambda: None, **parts):
    module = tf.Module()
    module.kernel = tf.Variable(np.arange(16, dtype="float32").reshape(4, 4))
    for name, part in parts.items():
        setattr(module, name, part)

    @tf.function(input_signature=[SPEC], autograph=False)
    def serve(x):
        effect()
        return x @ module.kernel

    tf.saved_model.save(module, folder, serve)
    return folder


def edit(folder, change):
    saved = SavedModel.FromString((folder / "saved_model.pb").read_bytes())
    change(saved.meta_graphs[0])
    (folder / "saved_model.pb").write_bytes(saved.SerializeToString())


def nodes(graph, op):
    return [n for f in graph.graph_def.library.function for n in f.node_def if n.op == op]


def in_a_branch(path):
    tf.cond(tf.random.uniform([]) < 2, lambda: tf.io.write_file(path, "x"), tf.no_op)


@pytest.mark.parametrize(
    ("op", "effect"),
    [
        ("WriteFile", lambda path: tf.io.write_file(path, "x")),
        ("WriteFile", in_a_branch),
        ("ReadFile", tf.io.read_file),
        ("MatchingFiles", tf.io.matching_files),
        ("PrintV2", lambda path: tf.print("x", output_stream=f"file://{path}")),
        ("EagerPyFunc", lambda path: tf.py_function(lambda: 0, [], tf.int32)),
        ("PyFuncStateless", lambda path: tf.numpy_function(int, [], tf.int64, stateful=False)),
        (
            "ImmutableConst",
            lambda path: tf.raw_ops.ImmutableConst(dtype="uint8", shape=1, memory_region_name=path),
        ),
        (
            "SaveV2",
            lambda path: tf.raw_ops.SaveV2(
                prefix=path, tensor_names=["a"], shape_and_slices=[""], tensors=[1]
            ),
        ),
        (
            "RestoreV2",
            lambda path: tf.raw_ops.RestoreV2(
                prefix=path, tensor_names=["a"], shape_and_slices=[""], dtypes=[tf.int32]
            ),
        ),
    ],
)
def test_an_op_that_reaches_outside_is_named(tmp_path, op, effect):
    save(tmp_path / "saved", lambda: effect(str(tmp_path / "touched")))
    with pytest.raises(PrunerError, match=f"has the op '?{op}"):
        load_checked(tmp_path / "saved")
    assert [path.name for path in tmp_path.iterdir()] == ["saved"]


def test_what_runs_at_load_time_is_refused_before_it_runs(tmp_path):
    touched = tmp_path / "touched"

    class Resource(tf.saved_model.experimental.TrackableResource):
        def _create_resource(self):
            return tf.raw_ops.VarHandleOp(dtype=tf.float32, shape=[], shared_name="resource")

        def _initialize(self):
            tf.io.write_file(str(touched), "x")
            return 1

    save(tmp_path / "saved", resource=Resource())
    with pytest.raises(PrunerError, match="WriteFile"):
        load_checked(tmp_path / "saved")
    assert not touched.exists()
    tf.saved_model.load(tmp_path / "saved")
    assert touched.exists()


def test_a_table_passes_unless_it_comes_from_a_file(tmp_path):
    (tmp_path / "words.txt").write_text("a\nb\n")
    source = tf.lookup.TextFileInitializer(str(tmp_path / "words.txt"), tf.string, -2, tf.int64, -1)
    with pytest.raises(PrunerError, match="InitializeTableFromTextFileV2"):
        load_checked(save(tmp_path / "file", table=tf.lookup.StaticHashTable(source, -1)))
    table = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(["a"], [7]), -1)
    loaded = load_checked(save(tmp_path / "memory", lambda: tf.print("x"), table=table))
    assert tf.raw_ops.LookupTableSizeV2(table_handle=loaded.table.resource_handle) == 1


def serve_the_saver(graph):
    graph.signature_def["serving_default"].outputs["y"].name = graph.saver_def.save_tensor_name


def restore_by_saving(graph):
    graph.saver_def.restore_op_name = graph.saver_def.save_tensor_name


def restore_another_file(graph):
    (node,) = nodes(graph, "RestoreV2")
    node.input[0] = node.input[1]


def expose_the_saver(graph):
    names = [function.signature.name for function in graph.graph_def.library.function]
    graph.object_graph_def.concrete_functions.get_or_create(next(n for n in names if "_save" in n))


def use_an_unknown_op(graph):
    nodes(graph, "MatMul")[0].op = "NeverHeardOf"


@pytest.mark.parametrize(
    ("op", "change"),
    [
        ("SaveV2", serve_the_saver),
        ("SaveV2", restore_by_saving),
        ("RestoreV2", restore_another_file),
        ("SaveV2", expose_the_saver),
        ("NeverHeardOf", use_an_unknown_op),
    ],
)
def test_only_the_saver_may_use_its_ops_and_unknown_ones_are_refused(tmp_path, op, change):
    edit(save(tmp_path), change)
    with pytest.raises(PrunerError, match=op):
        load_checked(tmp_path)


def test_a_damaged_graph(tmp_path):
    (save(tmp_path) / "saved_model.pb").write_bytes(b"not a graph")
    with pytest.raises(PrunerError, match="is damaged"):
        load_checked(tmp_path)


def test_a_refused_model_can_still_be_pruned_without_samples(tmp_path):
    saved = save(tmp_path / "saved", lambda: tf.io.write_file(str(tmp_path / "touched"), "x"))
    np.savez(tmp_path / "x.npz", np.ones((16, 4), "float32"))
    options = {"sparsity": 0.5, "block": [1, 1]}
    recipe = Recipe(**options, calibration={"data": str(tmp_path / "x.npz")})
    with pytest.raises(PrunerError, match="WriteFile"):
        prune_checkpoint(saved, tmp_path / "out", recipe)
    assert {path.name for path in tmp_path.iterdir()} == {"saved", "x.npz"}
    prune_checkpoint(saved, tmp_path / "out", Recipe(**options))
    assert {path.name for path in tmp_path.iterdir()} == {"saved", "x.npz", "out"}
