"""The private TensorFlow names that reading graphs needs. A test fails if one moves."""

from pathlib import Path
from typing import Any

import tensorflow as tf
from tensorflow.python.framework import op_def_registry
from tensorflow.python.saved_model import loader_impl


def meta_graphs(folder: Path) -> list[Any]:
    """A SavedModel's graphs, from the file that `tf.saved_model.load` would read. Nothing runs."""
    return list(loader_impl.parse_saved_model(str(folder)).meta_graphs)


def op_definition(name: str) -> Any:
    """The `OpDef` of a registered op, or None."""
    return op_def_registry.get(name)


def called_graph(call: tf.Operation) -> tf.Graph:
    """The body of the function that a `PartitionedCall` runs."""
    return call.graph._get_function(call.get_attr("f").name).graph


def copy_function(name: str, source: tf.Graph, destination: tf.Graph) -> None:
    """Make a function, and all that it calls, known to another graph."""
    destination._add_function_recursive(source._get_function(name))
