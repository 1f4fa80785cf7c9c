"""The private TensorFlow names that reading graphs needs. A test fails if one moves."""

from pathlib import Path
from typing import Any

import tensorflow as tf
from tensorflow.python.framework import op_def_registry
from tensorflow.python.saved_model import loader_impl


def meta_graphs(folder: Path) -> list[Any]:
    """Parse a SavedModel's graphs from the file that TensorFlow would load, and run nothing."""
    return list(loader_impl.parse_saved_model(str(folder)).meta_graphs)


def op_definition(name: str) -> Any:
    """Return the `OpDef` of a registered op, or None."""
    return op_def_registry.get(name)


def called_graph(call: tf.Operation) -> tf.Graph:
    """Return the body of the function that a `PartitionedCall` op runs."""
    return call.graph._get_function(call.get_attr("f").name).graph


def copy_function(name: str, source: tf.Graph, destination: tf.Graph) -> None:
    """Make a function, and all that it calls, known to another graph."""
    destination._add_function_recursive(source._get_function(name))
