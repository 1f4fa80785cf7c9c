"""Takes the dense and the pruned network from one stage to the next."""

import itertools
from collections.abc import Collection, Iterable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf
import torch

from pruner.data.disk_list import DiskList
from pruner.data.runnable import Inputs
from pruner.models.protocol import LayerInputs, ParallelOps
from pruner.models.transformers.feeding import CANNOT_RUN, Arguments, arguments_for
from pruner.models.transformers.library import contained
from pruner.models.transformers.linear_ops import Use, find_uses, stages_of
from pruner.models.transformers.network import Network
from pruner.models.transformers.padding import MASKS
from pruner.models.transformers.replay import Memory, Replay, Settled
from pruner.models.transformers.tensors import device, to_tensorflow, to_torch
from pruner.models.transformers.tracing import Interceptor, Trace


class TransformersPass:
    def __init__(self, network: Network, kernels: Collection[str], batches: DiskList) -> None:
        self._network, self._batches = network, batches
        self._interceptor = Interceptor(_unchunked(network.private_module()))
        sample, padded = _survey(network.module, batches)
        with contained(CANNOT_RUN):
            self._trace = Trace(self._interceptor, sample)
        uses, self.obstacles = find_uses(network, self._trace, kernels, sample, padded)
        self._uses = stages_of(uses, self._trace)
        self.order = list(self._uses)

        self._substitutes: dict[str, tf.Tensor] = {}
        self._converted: dict[str, torch.Tensor] | None = {}
        """By path, what loading makes of the substitutes that it converts. None if out of date."""
        self._memories: DiskList | None = None
        self._settled = Settled(self._trace, 0)

    def observe(self, stage: ParallelOps) -> Iterator[tuple[LayerInputs, LayerInputs]]:
        use, weights = self._uses[stage], self._pruned_weights()
        settled = Settled(self._trace, use.start)
        recalled: Iterable[tuple[Memory, Memory]] = self._memories or itertools.repeat(({}, {}))
        memories = DiskList()
        try:
            for inputs, (dense_memory, pruned_memory) in zip(self._batches, recalled, strict=False):
                dense = pruned = self._replay(use, settled, dense_memory, inputs, {})
                if self._substitutes:
                    pruned = self._replay(use, settled, pruned_memory, inputs, weights)
                if stage != self.order[-1]:
                    memories.append((dense.memory, pruned.memory))
                seen = _seen(use, dense)
                # Rows that a router picks may differ between the two, and then cannot be paired.
                is_paired = pruned is not dense and _shapes(pruned) == _shapes(dense)
                yield seen, _seen(use, pruned) if is_paired else seen
        except BaseException:
            memories.close()
            raise
        self._forget()
        self._memories = memories
        if memories:
            self._settled = settled

    def substitute(self, name: str, values: tf.Tensor) -> None:
        self._substitutes[name] = values
        paths = self._network.paths_of.get(name)
        if paths is None:
            self._converted = None
        if paths is None or any(self._is_skipped(paths[0])):
            self._forget()

    def close(self) -> None:
        self._forget()
        self._substitutes, self._converted = {}, {}

    def _replay(
        self, use: Use, settled: Settled, memory: Memory, inputs: Inputs, weights: dict[str, Any]
    ) -> Replay:
        replay = Replay(use, settled, memory, arguments_for(self._network.module, inputs))
        with contained(CANNOT_RUN):
            replay.run(self._interceptor, weights)
        return replay

    def _pruned_weights(self) -> dict[str, torch.Tensor]:
        """By path. Only those that will be read are widened, or copied to a GPU."""
        paths_of = self._network.paths_of
        if self._converted is None:
            changes = {n: to_torch(v) for n, v in self._substitutes.items() if n not in paths_of}
            loaded = self._network.changed(changes)
            self._converted = {
                path: tensor
                for path, tensor in loaded.module.state_dict().items()
                if path not in loaded.name_of or loaded.name_of[path] in changes
            }
        weights: dict[str, torch.Tensor] = {}
        for name, values in self._substitutes.items():
            if name in paths_of and not all(self._is_skipped(paths_of[name][0]) or [False]):
                weights |= dict.fromkeys(paths_of[name], to_torch(values).to(device()))
        return weights | self._converted

    def _is_skipped(self, path: str) -> list[bool]:
        """For each operation that reads a weight, whether its result is remembered."""
        return [self._settled.skipped[reader.time] for reader in self._trace.weights[path].readers]

    def _forget(self) -> None:
        if self._memories is not None:
            self._memories.close()
        self._memories, self._settled = None, Settled(self._trace, 0)


def _unchunked(module: torch.nn.Module) -> torch.nn.Module:
    """An MLP that takes a few tokens at a time would be called differently in each batch."""
    for inner in module.modules():
        if hasattr(inner, "chunk_size_feed_forward"):
            inner.chunk_size_feed_forward = 0
    return module


def _survey(module: Any, batches: DiskList) -> tuple[Arguments, set[str]]:
    """A few samples to trace, and the names of the masks that mark padding in any batch."""
    first = arguments_for(module, next(iter(batches)))
    masks, padded = [name for name in MASKS if name in first], set()
    for inputs in batches if masks else ():
        arguments = arguments_for(module, inputs)
        padded |= {name for name in masks if name in arguments and not arguments[name].all()}
    # With as many samples as tokens, their axes could not be told apart.
    count = min({2, 3, 4} - {first[name].shape[-1] for name in masks})
    return {
        name: x[np.arange(count) % len(x)] if isinstance(x, torch.Tensor) else x
        for name, x in first.items()
    }, padded


def _shapes(replay: Replay) -> list[torch.Size]:
    return [x.shape for x in replay.inputs]


def _seen(use: Use, replay: Replay) -> LayerInputs:
    skip, gain = (None if x is None else to_tensorflow(x) for x in (replay.skip, use.gain))
    return LayerInputs([to_tensorflow(x) for x in replay.inputs], skip, gain)
