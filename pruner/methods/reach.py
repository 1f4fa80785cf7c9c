"""Finds the parts of a model that the samples say nothing about.

Those are the kernels that no sample reaches, such as a vision tower's when the samples are text,
and those that read only an input which never varies, such as zeros that stand in for missing data.
"""

from collections.abc import Collection
from contextlib import closing

import numpy as np
import tensorflow as tf

from pruner.data.disk_list import DiskList
from pruner.data.overlap import number_by_content
from pruner.models.protocol import UNREACHED, Model


def unreached_kernels(model: Model, kernels: Collection[str], batches: DiskList) -> list[str]:
    """Return those of `kernels` that the model does not apply to these batches."""
    if not kernels:
        return []
    with closing(model.sequential_pass(kernels, batches)) as layer_pass:
        return [name for name in kernels if layer_pass.obstacles.get(name) == UNREACHED]


def constant_inputs(model: Model, batches: DiskList) -> list[str]:
    """Return the names of the floating-point inputs that are the same in all samples."""
    names, first = tf.nest.flatten(model.input_spec.names), tf.nest.flatten(batches[0])
    if not 1 < len(names) == len(first):
        return []
    numbers = {
        name: number_by_content(tf.nest.flatten(batch)[index] for batch in batches)
        for index, name in enumerate(names)
        if first[index].dtype.kind == "f" and "mask" not in name
    }
    return [name for name, found in numbers.items() if len(found) > 1 and not found.any()]


def constant_kernels(model: Model, kernels: Collection[str], batches: DiskList) -> list[str]:
    """Return those of `kernels` that read nothing but `constant_inputs`."""
    if not constant_inputs(model, batches):
        return []
    found: list[str] = []
    with closing(model.sequential_pass(kernels, batches)) as layer_pass:
        for ops in layer_pass.order:
            inputs = (np.asarray(dense.inputs[0]) for dense, _ in layer_pass.observe(ops))
            found += [] if number_by_content(inputs).any() else [op.kernel for op in ops]
    return found
