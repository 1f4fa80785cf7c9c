"""Runs a module as far as one site, and skips the calls whose results it remembers.

A call that ended before the first unsettled site began can never give another result. Only the
outermost such calls are remembered, and of their tensors only those that something else reads.
So a batch's memory is about one layer's input, and each product runs once.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from pruner.models.transformers.feeding import Arguments
from pruner.models.transformers.forms import channels_last
from pruner.models.transformers.linear_ops import Use
from pruner.models.transformers.sums import ADDITIONS
from pruner.models.transformers.tensors import device, mapped, tensors_in, to_numpy
from pruner.models.transformers.tracing import Call, CallKey, Forward, Interceptor, Trace

Memory = dict[CallKey, Any]
"""The results of calls on one batch, with a `_Kept` for each tensor."""


class Settled:
    """The calls to remember once all that happens before `time` is final."""

    def __init__(self, trace: Trace, time: int) -> None:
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


class Replay:
    """One run on one batch. It gathers what the site sees, and the memory for the next run."""

    def __init__(self, use: Use, settled: Settled, memory: Memory, arguments: Arguments) -> None:
        self.inputs: list[torch.Tensor] = []
        self.skip: torch.Tensor | None = None
        self.memory: Memory = {}
        self._output_shape: tuple[int, ...] = ()
        self._use, self._settled, self._recalled, self._arguments = use, settled, memory, arguments

    def run(self, interceptor: Interceptor, weights: Mapping[str, torch.Tensor]) -> None:
        try:
            interceptor.run(self._handle, self._arguments, weights)
        except _Arrived as arrival:
            if self._use.sum and arrival.skip is not None:
                skip = self._use.sum.outputs_last(arrival.skip).reshape(self._output_shape)
                self.skip = self._use.rows[0].real(skip, self._arguments)

    def _handle(self, key: CallKey, proceed: Forward, forward: Any, first: Any) -> Any:
        if key[-1][0] == self._use.path:
            return self._visit(proceed, forward, first)
        is_read = self._settled.is_read.get(key)
        if key in self._recalled:
            kept = self._recalled[key]
            if is_read is not None:
                self.memory[key] = _each(_Kept.still, kept, is_read, _Kept)
            return mapped(_Kept.tensor, kept, _Kept)
        result = proceed()
        if is_read is not None:
            self.memory[key] = _each(_Kept.of, result, is_read, torch.Tensor)
        return result

    def _visit(self, proceed: Forward, forward: Any, x: torch.Tensor) -> Any:
        use, form = self._use, self._use.site.form
        rows = use.rows[len(self.inputs)]
        self.inputs.append(rows.real(channels_last(form, x), self._arguments))
        if len(self.inputs) < len(use.calls):
            return proceed()
        if use.sum is None:
            raise _Arrived
        # Only the other term of the sum matters, so zeros stand in for the product.
        output = x.new_zeros(len(x), *forward(x[:0]).shape[1:])
        self._output_shape = channels_last(form, output).shape
        return output.as_subclass(_Probe)


class _Arrived(Exception):  # noqa: N818 - it is no error.
    def __init__(self, skip: torch.Tensor | None = None) -> None:
        self.skip = skip


class _Probe(torch.Tensor):
    """Ends the run when it, or a tensor made from it, is added to another."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.__name__ in ADDITIONS:
            raise _Arrived(args[isinstance(args[0], cls)])
        return super().__torch_function__(func, types, args, kwargs)


@dataclass(frozen=True)
class _Kept:
    """A remembered tensor. Both ways it is copied, since the model may overwrite it."""

    shape: tuple[int, ...]
    values: Any
    """An array, or None if nothing will read it."""

    @staticmethod
    def of(tensor: torch.Tensor, is_read: bool) -> "_Kept":
        is_needed = is_read or not tensor.is_floating_point()
        return _Kept(tuple(tensor.shape), to_numpy(tensor).copy() if is_needed else None)

    def still(self, is_read: bool) -> "_Kept":
        is_needed = is_read or self.values is None or self.values.dtype.kind != "f"
        return self if is_needed else _Kept(self.shape, None)

    def tensor(self) -> torch.Tensor:
        if self.values is None:  # NaN, so that a mistake about what is read cannot go unnoticed.
            return torch.full((), math.nan, device=device()).expand(self.shape)
        return torch.tensor(self.values, device=device())


def _each(keep: Callable[[Any, bool], _Kept], result: Any, is_read: list[bool], kind: type) -> Any:
    count = len(list(tensors_in(result, kind)))
    # A result that is built otherwise than in the trace is kept whole.
    flags = iter(is_read if count == len(is_read) else [True] * count)
    return mapped(lambda item: keep(item, next(flags)), result, kind)


def _outermost(call: Call, time: int) -> Iterator[Call]:
    for inner in call.inner:
        if inner.stop <= time and inner.is_replaceable:
            yield inner
        elif inner.start < time:
            yield from _outermost(inner, time)
