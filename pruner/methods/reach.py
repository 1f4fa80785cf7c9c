"""Finds the kernels that no sample reaches, such as a vision tower's when the samples are text."""

from collections.abc import Collection
from contextlib import closing

from pruner.data.disk_list import DiskList
from pruner.models.protocol import UNREACHED, Model


def unreached_kernels(model: Model, kernels: Collection[str], batches: DiskList) -> list[str]:
    """Return those of `kernels` that the model does not apply to these batches."""
    if not kernels:
        return []
    with closing(model.sequential_pass(kernels, batches)) as layer_pass:
        return [name for name in kernels if layer_pass.obstacles.get(name) == UNREACHED]
