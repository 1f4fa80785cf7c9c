"""A Hugging Face model that can be run, calibrated, cut and trained. Each edit gives a copy."""

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from threading import Event
from time import perf_counter
from typing import Any, Self

import torch
from numpy.typing import NDArray

from pruner.data.disk_list import DiskList
from pruner.data.runnable import ChannelVariances, Inputs, InputSpec, Runnable, Task
from pruner.errors import PrunerError
from pruner.formats.protocol import Checkpoint
from pruner.formats.safetensors.model_folder import ModelFolder
from pruner.models.precision import full_precision
from pruner.models.protocol import Activations, SequentialPass, Student, Values
from pruner.models.transformers.arguments import CANNOT_RUN, arguments_for, random_batch
from pruner.models.transformers.config_layers import renumbered
from pruner.models.transformers.exporting import ExportableModule
from pruner.models.transformers.groups import Run, find_groups
from pruner.models.transformers.layer_skipping import ModuleLayer, network_skipping, network_without
from pruner.models.transformers.layers import find_layers
from pruner.models.transformers.library import calling_transformers
from pruner.models.transformers.network import Network
from pruner.models.transformers.normalization import normalization_variances
from pruner.models.transformers.readout import Readout
from pruner.models.transformers.resizing import ModuleGroup, cut_network
from pruner.models.transformers.saving import (
    ConfigCannotStateError,
    StoredForm,
    renumber_alignment_heads,
    stored_form,
    width_changes,
)
from pruner.models.transformers.sequential_pass import TransformersPass
from pruner.models.transformers.single_samples import check_repeatable, run_as_if_alone
from pruner.models.transformers.tensors import device, to_numpy, to_torch
from pruner.models.transformers.tracing import Interceptor, ModuleTrace
from pruner.models.transformers.training import TransformersStudent, activations_of
from pruner.weights.groups import Group, KeptUnits
from pruner.weights.residual_layers import ResidualLayer


@dataclass(frozen=True, eq=False)
class TransformersModel:
    network: Network
    readout: Readout
    input_spec: InputSpec
    original: "TransformersModel | None" = None
    """The model as it was opened, if this one is edited. Groups and layers are found in that."""
    widths: Mapping[str, int] = field(default_factory=dict)
    """The width of each group that has been cut, by the group's name."""
    dropped: frozenset[str] = frozenset()
    """The names of the layers that have been dropped."""
    trial_batch: Inputs = None
    """The samples on which cuts are tried, if the model cannot run on a random batch."""
    is_repeatable: Event = field(default_factory=Event)
    """Set once any version of this model has given the same outputs twice."""

    @property
    def task(self) -> Task:
        return self.readout.task

    @property
    def output_tasks(self) -> dict[str, Task]:
        """Only a model that answers questions has a second output of a known kind."""
        if hasattr(self.network.module, "aggregation_classifier"):
            return {"logits": self.task, "logits_aggregation": "logits"}
        finds_spans = hasattr(self.network.module, "qa_outputs")
        return dict.fromkeys(["start_logits", "end_logits"] if finds_spans else [], self.task)

    @property
    def threads(self) -> int | None:
        return torch.get_num_threads() if device().type == "cpu" else None

    @property
    def parameters(self) -> int:
        return sum(parameter.numel() for parameter in self.network.module.parameters())

    def run(self, inputs: Inputs) -> list[NDArray[Any]]:
        """Return for each sample the outputs that it has alone, whatever its padding."""
        if not self.is_repeatable.is_set():
            check_repeatable(self.run_batch, inputs)
            self.is_repeatable.set()
        return run_as_if_alone(self.run_batch, inputs)

    def run_batch(self, inputs: Inputs) -> list[NDArray[Any]]:
        """Return the outputs of one call of the module."""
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

    def sequential_pass(
        self, kernels: Collection[str], batches: DiskList, dropped: Collection[str] = ()
    ) -> SequentialPass:
        return TransformersPass(
            self.network, self.readout, kernels, batches, self._layers_named(dropped)
        )

    def with_values(self, values: Values) -> Self:
        gone = self._dropped_tensors()
        tensors = {name: to_torch(array) for name, array in values.items() if name not in gone}
        return self._edited(self.network.changed(tensors))

    def groups(self) -> list[Group]:
        return [
            group.narrowed(self.widths[group.name])
            if isinstance(group, ModuleGroup) and group.name in self.widths
            else group
            for group in self._remaining(self._original.found_groups)
        ]

    def cut(self, kept: KeptUnits) -> Self:
        kept = {group: kept[group] for group in self._remaining(kept) if not kept[group].all()}
        widths = {group.name: int(units.sum()) for group, units in kept.items()}
        return self._edited(cut_network(self.network, kept), widths={**self.widths, **widths})

    def residual_layers(self) -> list[ResidualLayer]:
        return [layer for layer in self._original.found_layers if layer.name not in self.dropped]

    def without_layers(self, names: Collection[str]) -> Self:
        network = network_without(self.network, self._layers_named(names))
        return self._edited(network, dropped=self.dropped.union(names))

    def skipping(self, names: Collection[str]) -> Runnable:
        return self._edited(network_skipping(self.network, self._layers_named(names)))

    def config_obstacle(self) -> str | None:
        """Return why config.json cannot state this model, in which case `save` refuses it."""
        try:
            self._stored_form()
        except ConfigCannotStateError as error:
            return error.reason
        return None

    def save(self, path: Path, original: Checkpoint, changed: Collection[str]) -> None:
        """Write a folder with the original's types and shards, and its layers renumbered."""
        if not isinstance(original, ModelFolder):
            raise TypeError("a Hugging Face model is saved as a copy of its folder")
        form, stored = self._stored_form(), self.network.stored
        before = {info.name: info for info in original.tensors}
        shapes = {n: tuple(x.shape) for n, x in stored.items() if x.shape != before[n].shape}
        renamed = {name: new for name in before if (new := renumbered(name, form.stacks)) != name}

        def values_of(name: str) -> NDArray[Any]:
            return to_numpy(stored[name]).astype(before[name].dtype, copy=False)

        names = {*changed, *shapes}
        original.write_resized(path, shapes, names, values_of, form.config_changes, renamed)
        renumber_alignment_heads(path, form)

    def exportable_module(self) -> torch.nn.Module:
        """Return a module that takes tensors by input name, and gives `run`'s outputs by name."""
        return ExportableModule(self.network, self.readout)

    def normalization_variances(self, inputs: Inputs) -> list[ChannelVariances]:
        processor = self.input_spec.image_processor
        return normalization_variances(self.network.module, processor, inputs, self.run)

    def random_inputs(self) -> Inputs:
        return self.trial_batch or random_batch(
            self.network.module, self.input_spec.image_processor
        )

    def with_trial_batch(self, load: Callable[[], Inputs]) -> Self:
        try:
            self.run_batch(self.random_inputs())
        except PrunerError:
            return replace(self, trial_batch=load())
        return self

    def activations(self, inputs: Inputs) -> Activations:
        return activations_of(self.network, self.readout, inputs, {})

    def student(self, names: Collection[str]) -> Student:
        return TransformersStudent(self.network, self.readout, names)

    @property
    def _original(self) -> "TransformersModel":
        return self.original or self

    def _edited(self, network: Network, **changes: Any) -> Self:
        return replace(self, network=network, original=self._original, **changes)

    @cached_property
    def found_groups(self) -> list[Group]:
        return find_groups(self.network, self._trace(), self._trial_run())

    @cached_property
    def found_layers(self) -> list[ModuleLayer]:
        return find_layers(self.network, self._trace(), self._trial_run())

    def _trace(self) -> ModuleTrace:
        arguments = arguments_for(self.network.module, self.random_inputs())
        with calling_transformers(
            "without calibration data a cut is tried on random inputs, which fail"
        ):
            return ModuleTrace(Interceptor(self.network.private_module()), arguments)

    def _trial_run(self) -> Run:
        """Return a function that runs any version of this model on one random batch."""
        inputs = self.random_inputs()

        def run(network: Network) -> list[NDArray[Any]]:
            with full_precision():
                return self._edited(network).run(inputs)

        outputs = run(self.network)
        return lambda network: outputs if network is self.network else run(network)

    def _layers_named(self, names: Collection[str]) -> list[ModuleLayer]:
        layers = {layer.name: layer for layer in self._original.found_layers} if names else {}
        for name in names:
            if obstacle := layers[name].obstacle if name in layers else "there is no such layer":
                raise PrunerError(f"{name} cannot be dropped: {obstacle}")
        return [layers[name] for name in names]

    def _dropped_tensors(self) -> set[str]:
        return {name for layer in self._layers_named(self.dropped) for name in layer.tensors}

    def _remaining(self, groups: Iterable[Group]) -> list[Group]:
        """Leave out the groups of dropped layers."""
        gone = self._dropped_tensors()
        return [group for group in groups if gone.isdisjoint(cut.tensor for cut in group.cuts)]

    def _stored_form(self) -> StoredForm:
        groups = self._remaining(self._original.found_groups) if self.widths else []
        changes = width_changes(groups, self.widths)
        layers = self._original.found_layers if self.dropped else []
        dense, dropped = self._original.network, sorted(self.dropped)
        return stored_form(self.network, dense, changes, layers, dropped, self._trial_run())
