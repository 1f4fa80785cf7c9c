"""Runs a module as far as one linear op, with cached results for the calls before it.

Linear ops are pruned in order, so a call that ends before the current op begins is finished: its
result will not change again. Only the outermost finished calls are cached, and of their tensors
only those that a later op reads. A batch's cache is therefore about the size of one layer's
input, and each matrix product runs once.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from pruner.models.transformers.arguments import Arguments
from pruner.models.transformers.forms import channels_last
from pruner.models.transformers.layer_skipping import Passthrough
from pruner.models.transformers.linear_ops import ModuleLinearOp
from pruner.models.transformers.residual_paths import ADDITIONS
from pruner.models.transformers.tensors import device, map_tensors, tensors_in, to_numpy
from pruner.models.transformers.tracing import (
    CallKey,
    Forward,
    Interceptor,
    ModuleCall,
    ModuleTrace,
)

CallCache = dict[CallKey, Any]
"""The results of calls on one batch, with a `_CachedTensor` for each tensor."""


class FinishedCalls:
    """The outermost calls that end before `time`, and whose results can be cached."""

    def __init__(self, trace: ModuleTrace, time: int) -> None:
        calls = list(_outermost(trace.root, time))
        self.skipped = np.zeros(len(trace.operations), bool)
        """For each operation, whether one of those calls holds it."""
        for call in calls:
            self.skipped[call.start : call.stop] = True
        self.is_read = {
            call.key: [
                not all(self.skipped[reader.time] for reader in value.readers)
                for value in call.outputs
            ]
            for call in calls
        }
        """For each tensor of each call's result, whether any other operation reads it."""


class PartialRun:
    """One run on one batch. It collects the op's inputs and skip term, and the next run's cache."""

    def __init__(
        self,
        traced: ModuleLinearOp,
        finished: FinishedCalls,
        cache: CallCache,
        arguments: Arguments,
        dropped: Mapping[str, Passthrough],
    ) -> None:
        """`dropped` gives, by path, what stands in for each layer that this run skips."""
        self._traced, self._finished, self._earlier_cache = traced, finished, cache
        self._arguments, self._dropped = arguments, dropped
        self.inputs: list[torch.Tensor] = []
        self.skip: torch.Tensor | None = None
        self.cache: CallCache = {}
        self._output_shape: tuple[int, ...] = ()

    def run(self, interceptor: Interceptor, weights: Mapping[str, torch.Tensor]) -> None:
        try:
            interceptor.run(self._handle, self._arguments, weights)
        except _StopRun as stop:
            if self._traced.residual and stop.skip is not None:
                skip = self._traced.residual.outputs_last(stop.skip).reshape(self._output_shape)
                self.skip = self._traced.layouts[0].real(skip, self._arguments)

    def _handle(self, key: CallKey, proceed: Forward) -> Any:
        if key[-1][0] == self._traced.path:
            return self._collect(proceed)
        is_read = self._finished.is_read.get(key)
        if key in self._earlier_cache:
            kept = self._earlier_cache[key]
            if is_read is not None:
                self.cache[key] = _cache_each(_CachedTensor.trimmed, kept, is_read, _CachedTensor)
            return map_tensors(_CachedTensor.tensor, kept, _CachedTensor)
        passthrough = self._dropped.get(key[-1][0])
        result = passthrough(*proceed.args, **proceed.keywords) if passthrough else proceed()
        if is_read is not None:
            self.cache[key] = _cache_each(_CachedTensor.of, result, is_read, torch.Tensor)
        return result

    def _collect(self, proceed: Forward) -> Any:
        x = (*proceed.args, *proceed.keywords.values())[0]
        traced, form = self._traced, self._traced.op.form
        layout = traced.layouts[len(self.inputs)]
        self.inputs.append(layout.real(channels_last(form, x), self._arguments))
        if len(self.inputs) < len(traced.calls):
            return proceed()
        if traced.residual is None:
            raise _StopRun
        # Only the other term of the sum matters, so zeros stand in for the product.
        output = x.new_zeros(len(x), *proceed.func(x[:0]).shape[1:])
        self._output_shape = channels_last(form, output).shape
        return output.as_subclass(_StopAtAddition)


class _StopRun(Exception):  # noqa: N818 - it is no error.
    def __init__(self, skip: torch.Tensor | None = None) -> None:
        self.skip = skip


class _StopAtAddition(torch.Tensor):
    """Ends the run when it, or a tensor made from it, is added to another."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.__name__ in ADDITIONS:
            raise _StopRun(args[isinstance(args[0], cls)])
        return super().__torch_function__(func, types, args, kwargs)


@dataclass(frozen=True)
class _CachedTensor:
    """A tensor in the cache. It is copied in and out, since the model may overwrite it."""

    shape: tuple[int, ...]
    values: Any
    """An array, or None if nothing will read it."""

    @staticmethod
    def of(tensor: torch.Tensor, is_read: bool) -> "_CachedTensor":
        is_needed = is_read or not tensor.is_floating_point()
        return _CachedTensor(tuple(tensor.shape), to_numpy(tensor).copy() if is_needed else None)

    def trimmed(self, is_read: bool) -> "_CachedTensor":
        """Drop the values once nothing will read them."""
        is_needed = is_read or self.values is None or self.values.dtype.kind != "f"
        return self if is_needed else _CachedTensor(self.shape, None)

    def tensor(self) -> torch.Tensor:
        if self.values is None:  # NaN, so that a mistake about what is read cannot go unnoticed.
            return torch.full((), math.nan, device=device()).expand(self.shape)
        return torch.tensor(self.values, device=device())


def _cache_each(
    keep: Callable[[Any, bool], _CachedTensor], result: Any, is_read: list[bool], kind: type
) -> Any:
    count = len(list(tensors_in(result, kind)))
    # A result that is built otherwise than in the trace is kept whole.
    flags = iter(is_read if count == len(is_read) else [True] * count)
    return map_tensors(lambda item: keep(item, next(flags)), result, kind)


def _outermost(call: ModuleCall, time: int) -> Iterator[ModuleCall]:
    for inner in call.inner:
        if inner.stop <= time and inner.is_replaceable:
            yield inner
        elif inner.start < time:
            yield from _outermost(inner, time)
