"""The shapes and types for which a graph is traced."""

from collections.abc import Iterable
from typing import Any

import tensorflow as tf


def common_specs(batches: Iterable[Any]) -> Any:
    """The tightest specs that all `batches` fit, in their structure."""
    specs = None
    for batch in batches:
        own = tf.nest.map_structure(lambda x: tf.TensorSpec(x.shape, tf.as_dtype(x.dtype)), batch)
        specs = own if specs is None else tf.nest.map_structure(_common_spec, specs, own)
    return specs


def _common_spec(a: tf.TensorSpec, b: tf.TensorSpec) -> tf.TensorSpec:
    return a.most_specific_common_supertype([b])
