"""Fails if a private TensorFlow name that graphs are read with moves."""

import tensorflow as tf

from pruner.models.graph import _internals


def test_meta_graphs(tmp_path):
    tf.saved_model.save(tf.Module(), tmp_path)
    (graph,) = _internals.meta_graphs(tmp_path)
    assert list(graph.meta_info_def.tags) == ["serve"]


def test_op_definition():
    assert _internals.op_definition("WriteFile").is_stateful
    assert _internals.op_definition("NeverHeardOf") is None


def test_called_functions():
    inner = tf.function(tf.sin, autograph=False)
    outer = tf.function(lambda x: inner(-x), autograph=False).get_concrete_function(tf.ones(()))
    (call,) = (op for op in outer.graph.get_operations() if op.type == "PartitionedCall")
    assert "Sin" in [op.type for op in _internals.called_graph(call).get_operations()]
    name, other = call.get_attr("f").name, tf.Graph()
    _internals.copy_function(name, outer.graph, other)
    assert [function.signature.name for function in other.as_graph_def().library.function] == [name]
