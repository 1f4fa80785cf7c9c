"""Finds the parts of a model that the samples say nothing about.

Those are the kernels that no sample reaches, such as a vision tower's when the samples are text,
and those that read only an input which never varies, such as zeros that stand in for missing data.
"""

from collections.abc import Collection
from contextlib import closing

import numpy as np
import tensorflow as tf

from pruner.data.disk_list import DiskList
from pruner.data.overlap import count_distinct
from pruner.models.protocol import UNREACHED, Model


def unreached_kernels(model: Model, kernels: Collection[str], batches: DiskList) -> list[str]:
    """Return those of `kernels` that the model does not apply to these batches."""
    if not kernels:
        return []
    with closing(model.sequential_pass(kernels, batches)) as layer_pass:
        return [name for name in kernels if layer_pass.obstacles.get(name) == UNREACHED]


def constant_inputs(model: Model, batches: DiskList) -> list[str]:
    """Return the names of the inputs that are the same in all samples, while others vary.

    Only floating-point inputs count. Masks and integers, such as token types, are often constant.
    """
    names, first = tf.nest.flatten(model.input_spec.names), tf.nest.flatten(batches[0])
    if len(names) != len(first) or len(names) == 1:
        return []
    constant = [
        name
        for index, name in enumerate(names)
        if first[index].dtype.kind == "f" and "mask" not in name
        if count_distinct(tf.nest.flatten(batch)[index] for batch in batches) == 1
    ]
    return constant if constant and count_distinct(batches) > 1 else []


def constant_kernels(model: Model, kernels: Collection[str], batches: DiskList) -> list[str]:
    """If there are `constant_inputs`, return those of `kernels` whose own input never varies."""
    if not constant_inputs(model, batches):
        return []
    found: list[str] = []
    with closing(model.sequential_pass(kernels, batches)) as layer_pass:
        for ops in layer_pass.order:
            inputs = (np.asarray(in_dense.inputs[0]) for in_dense, _ in layer_pass.observe(ops))
            if count_distinct(inputs) == 1:
                found += [op.kernel for op in ops]
    return found
