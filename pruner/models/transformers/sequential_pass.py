"""The layer-by-layer calibration pass through a torch module, dense and pruned side by side."""

import itertools
from collections.abc import Collection, Iterable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf
import torch

from pruner.data.disk_list import DiskList
from pruner.data.runnable import Inputs
from pruner.errors import PrunerError
from pruner.models.protocol import Directions, LayerInputs, ParallelOps
from pruner.models.transformers.arguments import CANNOT_RUN, Arguments, arguments_for
from pruner.models.transformers.gradients import output_gradients
from pruner.models.transformers.layer_skipping import ModuleLayer
from pruner.models.transformers.library import calling_transformers
from pruner.models.transformers.linear_ops import ModuleLinearOp, find_linear_ops, parallel_ops
from pruner.models.transformers.network import Network
from pruner.models.transformers.padding import MASKS
from pruner.models.transformers.readout import Readout
from pruner.models.transformers.replay import CallCache, FinishedCalls, PartialRun
from pruner.models.transformers.tensors import device, to_tensorflow, to_torch
from pruner.models.transformers.tracing import Interceptor, ModuleTrace


class TransformersPass:
    """A `SequentialPass` for a Hugging Face model. That protocol documents the public methods.

    It visits the linear ops of `kernels` in running order. For each, it gives the inputs in the
    dense model and in a copy that has the weights that were pruned so far.
    """

    def __init__(
        self,
        network: Network,
        readout: Readout,
        kernels: Collection[str],
        batches: DiskList,
        dropped: Collection[ModuleLayer] = (),
    ) -> None:
        """The dense side runs the `dropped` layers, and the pruned side skips them."""
        self._dropped = {layer.path: layer.passthrough for layer in dropped}
        gone = {name for layer in dropped for name in layer.tensors if name in kernels}
        kernels = [name for name in kernels if name not in gone]
        self._network, self._readout, self._batches = network, readout, batches
        self._interceptor = Interceptor(network.private_module())
        sample, padded = _tracing_batch(network.module, batches)
        with calling_transformers(CANNOT_RUN):
            self._trace = ModuleTrace(self._interceptor, sample)
        self._ops, self.obstacles = find_linear_ops(network, self._trace, kernels, sample, padded)
        self.obstacles |= dict.fromkeys(gone, "its layer is dropped")
        self._first_of = parallel_ops(self._ops)
        self.order = list(self._first_of)

        self._substitutes: dict[str, tf.Tensor] = {}
        self._converted: dict[str, torch.Tensor] | None = {}
        """By path, what loading makes of the substitutes that it converts. None if out of date."""
        self._caches: DiskList | None = None
        self._finished = FinishedCalls(self._trace, 0)

    def observe(self, ops: ParallelOps) -> Iterator[tuple[LayerInputs, LayerInputs]]:
        traced, weights = self._first_of[ops], self._pruned_weights()
        finished = FinishedCalls(self._trace, traced.start)
        recalled: Iterable[tuple[CallCache, CallCache]] = self._caches or itertools.repeat(({}, {}))
        caches = DiskList()
        try:
            for inputs, (dense_cache, pruned_cache) in zip(self._batches, recalled, strict=False):
                dense = pruned = self._replay(traced, finished, dense_cache, inputs, None)
                if self._substitutes or self._dropped:
                    pruned = self._replay(traced, finished, pruned_cache, inputs, weights)
                if ops != self.order[-1]:
                    caches.append((dense.cache, pruned.cache))
                dense_inputs = _layer_inputs(traced, dense)
                # Rows that a router picks may differ between the two, and then cannot be paired.
                is_paired = pruned is not dense and _shapes(pruned) == _shapes(dense)
                yield dense_inputs, _layer_inputs(traced, pruned) if is_paired else dense_inputs
        except BaseException:
            caches.close()
            raise
        self._clear_cache()
        self._caches = caches
        if caches:
            self._finished = finished

    def output_gradients(self, directions: Directions) -> Iterator[dict[str, tf.Tensor]]:
        for inputs in self._batches:
            arguments = arguments_for(self._network.module, inputs)
            try:
                with calling_transformers(CANNOT_RUN):
                    gradients = output_gradients(
                        self._interceptor, self._readout, self._ops, arguments, directions
                    )
            except PrunerError:  # Some op has no gradient, or overwrites what that needs.
                return
            yield gradients

    def substitute(self, name: str, values: tf.Tensor) -> None:
        self._substitutes[name] = values
        paths = self._network.paths_of.get(name)
        if paths is None:
            self._converted = None
        if paths is None or any(self._is_skipped(paths[0])):
            self._clear_cache()

    def close(self) -> None:
        self._clear_cache()
        self._substitutes, self._converted = {}, {}

    def _replay(
        self,
        traced: ModuleLinearOp,
        finished: FinishedCalls,
        cache: CallCache,
        inputs: Inputs,
        weights: dict[str, Any] | None,
    ) -> PartialRun:
        """Run the pruned model with `weights`, or the dense one if they are None."""
        arguments = arguments_for(self._network.module, inputs)
        dropped = {} if weights is None else self._dropped
        replay = PartialRun(traced, finished, cache, arguments, dropped)
        with calling_transformers(CANNOT_RUN):
            replay.run(self._interceptor, weights or {})
        return replay

    def _pruned_weights(self) -> dict[str, torch.Tensor]:
        """Return the substitutes by path, except those that only cached calls would read."""
        paths_of = self._network.paths_of
        if self._converted is None:
            changes = {n: to_torch(v) for n, v in self._substitutes.items() if n not in paths_of}
            self._converted = self._network.converted(changes)
        weights: dict[str, torch.Tensor] = {}
        for name, values in self._substitutes.items():
            if name in paths_of and not all(self._is_skipped(paths_of[name][0]) or [False]):
                weights |= dict.fromkeys(paths_of[name], to_torch(values).to(device()))
        return weights | self._converted

    def _is_skipped(self, path: str) -> list[bool]:
        """Tell, for each op that reads the weight at `path`, whether a cached call holds it."""
        return [self._finished.skipped[reader.time] for reader in self._trace.weights[path].readers]

    def _clear_cache(self) -> None:
        if self._caches is not None:
            self._caches.close()
        self._caches, self._finished = None, FinishedCalls(self._trace, 0)


def _tracing_batch(module: Any, batches: DiskList) -> tuple[Arguments, set[str]]:
    """Return a few samples to trace, and the names of the masks that mark padding in any batch."""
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


def _shapes(replay: PartialRun) -> list[torch.Size]:
    return [x.shape for x in replay.inputs]


def _layer_inputs(traced: ModuleLinearOp, replay: PartialRun) -> LayerInputs:
    skip, gain = (None if x is None else to_tensorflow(x) for x in (replay.skip, traced.gain))
    return LayerInputs([to_tensorflow(x) for x in replay.inputs], skip, gain)
