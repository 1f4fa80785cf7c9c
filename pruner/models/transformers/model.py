"""A Hugging Face model, as the methods see it."""

from collections.abc import Collection
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from time import perf_counter
from typing import Any, Self

import torch
from numpy.typing import NDArray

from pruner.data.disk_list import DiskList
from pruner.data.runnable import Inputs, InputSpec, Task
from pruner.formats.protocol import Checkpoint
from pruner.formats.safetensors.model_folder import ModelFolder
from pruner.models.protocol import Activations, SequentialPass, Student, Values
from pruner.models.transformers.arguments import CANNOT_RUN, arguments_for, random_batch
from pruner.models.transformers.groups import config_changes, cut_tensors, find_groups
from pruner.models.transformers.input_spec import read_input_spec
from pruner.models.transformers.library import calling_transformers
from pruner.models.transformers.network import Network, read_spec
from pruner.models.transformers.readout import Readout, readout_of
from pruner.models.transformers.sentences import read_pooling
from pruner.models.transformers.sequential_pass import TransformersPass
from pruner.models.transformers.tensors import device, to_numpy, to_torch
from pruner.models.transformers.training import TransformersStudent, activations_of
from pruner.weights.groups import Group, KeptUnits


@dataclass(frozen=True, eq=False)
class TransformersModel:
    network: Network
    readout: Readout
    input_spec: InputSpec
    config_changes: dict[str, Any] = field(default_factory=dict)
    """What cuts have changed in config.json. A dotted key reaches into a nested config."""

    @property
    def task(self) -> Task:
        return self.readout.task

    @property
    def threads(self) -> int | None:
        return torch.get_num_threads() if device().type == "cpu" else None

    @property
    def parameters(self) -> int:
        return sum(parameter.numel() for parameter in self.network.module.parameters())

    def run(self, inputs: Inputs) -> list[NDArray[Any]]:
        return [to_numpy(output) for output in self._forward(inputs)]

    def seconds(self, inputs: Inputs) -> float:
        """Time a batch without copying its outputs from a GPU, which can outlast computing them."""
        start = perf_counter()
        self._forward(inputs)
        if device().type == "cuda":
            torch.cuda.synchronize()
        return perf_counter() - start

    def _forward(self, inputs: Inputs) -> list[torch.Tensor]:
        arguments = arguments_for(self.network.module, inputs)
        with calling_transformers(CANNOT_RUN), torch.no_grad():
            return self.readout.outputs(self.network.module(**arguments), arguments)

    def sequential_pass(self, kernels: Collection[str], batches: DiskList) -> SequentialPass:
        return TransformersPass(self.network, kernels, batches)

    def with_values(self, values: Values) -> Self:
        return replace(self, network=self.network.changed(_tensors(values)))

    def groups(self) -> list[Group]:
        return list(self._groups)

    @cached_property
    def _groups(self) -> list[Group]:
        inputs = self.random_inputs()
        dense = self.run(inputs)

        def run(network: Network) -> list[NDArray[Any]]:
            return dense if network is self.network else replace(self, network=network).run(inputs)

        return find_groups(self.network, run)

    def cut(self, kept: KeptUnits) -> Self:
        tensors, changes = cut_tensors(self.network.stored, kept), config_changes(kept)
        network = self.network.changed(tensors, changes)
        return replace(self, network=network, config_changes=self.config_changes | changes)

    def save(self, path: Path, original: Checkpoint, changed: Collection[str]) -> None:
        """The folder keeps its stored names, types and shards."""
        assert isinstance(original, ModelFolder)
        stored, before = self.network.stored, {info.name: info for info in original.tensors}
        shapes = {n: tuple(x.shape) for n, x in stored.items() if x.shape != before[n].shape}

        def values_of(name: str) -> NDArray[Any]:
            return to_numpy(stored[name]).astype(before[name].dtype, copy=False)

        original.write_resized(path, shapes, {*changed, *shapes}, values_of, self.config_changes)

    def random_inputs(self) -> Inputs:
        return random_batch(self.network.module, self.input_spec.image_processor)

    def activations(self, inputs: Inputs) -> Activations:
        return activations_of(self.network, self.readout, inputs, {})

    def student(self, names: Collection[str]) -> Student:
        return TransformersStudent(self.network, self.readout, names)


def open_transformers(path: Path, checkpoint: Checkpoint) -> TransformersModel:
    pooling = read_pooling(path)
    spec = read_spec(path, without_head=pooling is not None)
    stored = {info.name: to_torch(checkpoint.read(info.name)) for info in checkpoint.tensors}
    network = Network(spec, stored)
    input_spec = read_input_spec(path, network.module, pooling)
    needs_pad = spec.module_class.__name__.endswith("ForSequenceClassification")
    if needs_pad and input_spec.tokenizer and spec.settings.get("pad_token_id") is None:
        # A causal classifier finds the end of each sample by it.
        network = network.changed({}, {"pad_token_id": input_spec.tokenizer.pad_token_id})
    return TransformersModel(network, readout_of(network, pooling), input_spec)


def _tensors(values: Values) -> dict[str, torch.Tensor]:
    return {name: to_torch(array) for name, array in values.items()}
