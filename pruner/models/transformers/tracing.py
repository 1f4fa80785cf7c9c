"""Traces a forward pass: the calls of submodules, the torch ops, and the tensors between them.

The time of an op is its index in the trace.
"""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial, update_wrapper
from itertools import chain
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from pruner.models.transformers.arguments import Arguments
from pruner.models.transformers.tensors import map_tensors, tensors_in

CallKey = tuple[tuple[str, int], ...]
"""Identifies a call across runs, by its call stack from the outermost module inward.

Each entry is a module's path, and how often its caller had called it before.
"""

Forward = partial[Any]
"""A submodule's `forward`, with the arguments of one call."""
Handler = Callable[[CallKey, Forward], Any]

RETURN = "return"
"""The name of the operation by which a module hands a tensor to its caller."""

_DESCRIBING = {"__get__", "__len__", "dim", "is_contiguous", "is_floating_point", "numel", "size"}
_WRITING = {"__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__"}
_MOST_CONSTANT_VALUES = 1 << 16


class Interceptor:
    """Routes each call of a submodule through a handler. It patches the module, so give a copy."""

    def __init__(self, module: torch.nn.Module) -> None:
        self.module = module
        self._handler: Handler
        self._stack: list[tuple[CallKey, Counter[str]]] = []
        for path, inner in module.named_modules():
            if hasattr(inner, "chunk_size_feed_forward"):
                inner.chunk_size_feed_forward = 0  # Or its calls would differ between batches.
            if path:
                forward = inner.forward
                inner.forward = update_wrapper(partial(self._call, path, forward), forward)

    def run(
        self,
        handler: Handler,
        arguments: Arguments,
        weights: Mapping[str, torch.Tensor],
        with_gradients: bool = False,
    ) -> Any:
        """Return the module's result, with `weights`, by path, in place of its own.

        For each call, `handler` gets its key and a function that makes the call. What it returns
        is the call's result.
        """
        self._handler, self._stack = handler, [((), Counter())]
        try:
            with torch.set_grad_enabled(with_gradients):
                return torch.func.functional_call(
                    self.module, dict(weights), (), arguments, tie_weights=False
                )
        finally:
            del self._handler

    def _call(self, path: str, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        caller, earlier = self._stack[-1]
        key = (*caller, (path, earlier[path]))
        earlier[path] += 1
        self._stack.append((key, Counter()))
        try:
            return self._handler(key, partial(forward, *args, **kwargs))
        finally:
            self._stack.pop()


@dataclass(eq=False)
class TracedTensor:
    """One version of a tensor. An in-place op makes a new version."""

    shape: tuple[int, ...]
    sources: frozenset[str]
    """The model's inputs that it depends on."""
    constant: torch.Tensor | None
    """Its values, if it is small and depends on no input."""
    readers: list["TracedOp"] = field(default_factory=list)


@dataclass(eq=False)
class TracedOp:
    time: int
    """Its index in the trace."""
    name: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    """As in `args`, a `TracedTensor` stands for each tensor."""
    inputs: list[TracedTensor]
    outputs: list[TracedTensor]


@dataclass(eq=False)
class ModuleCall:
    """One call of a submodule."""

    key: CallKey
    start: int
    arguments: dict[int | str, TracedTensor | None]
    """By position or keyword, with None for each that is not a traced tensor."""
    result: Any = None
    """What it returns, with a `TracedTensor` for each tensor."""
    stop: int = 0
    """Its ops are those with `start <= time < stop`."""
    outputs: list[TracedTensor] = field(default_factory=list)
    inner: list["ModuleCall"] = field(default_factory=list)
    is_replaceable: bool = False
    """Its result can be cached, and nothing else that it makes or overwrites is read later."""

    @property
    def path(self) -> str:
        return self.key[-1][0]

    @property
    def input(self) -> TracedTensor | None:
        return next(iter(self.arguments.values()), None)

    def holds(self, operation: TracedOp) -> bool:
        return self.start <= operation.time < self.stop


class ModuleTrace(TorchFunctionMode):
    """Runs a module once on `arguments`, and records what it does."""

    def __init__(self, interceptor: Interceptor, arguments: Arguments) -> None:
        super().__init__()
        self.operations: list[TracedOp] = []
        self.root = ModuleCall((), 0, {})
        self.calls_of: dict[str, list[ModuleCall]] = {}
        self._stack = [self.root]
        self._values = WeakIdKeyDictionary()  # Holding the tensors would take much memory.
        self._is_recording = True
        for name, tensor in arguments.items():
            if isinstance(tensor, torch.Tensor):
                self._make(tensor, frozenset([name]))
        state = interceptor.module.state_dict(keep_vars=True)
        self.weights = {path: self._value_of(tensor) for path, tensor in state.items()}
        with self:
            interceptor.run(self._record_call, arguments, {})
        for call in chain.from_iterable(self.calls_of.values()):
            call.is_replaceable = call.is_replaceable and not self._has_side_effects(call)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if not self._is_recording:
            return result
        name, made = func.__name__, list(tensors_in(result))
        is_in_place = name.endswith("_") and not name.endswith("__")
        if is_in_place or name in _WRITING or kwargs.get("inplace"):
            self._record(name, args, kwargs, list(tensors_in(args[:1])))
        elif made:
            # Dropout, or a cast to the same type, gives back its input and counts as nothing.
            if fresh := [tensor for tensor in made if tensor not in self._values]:
                self._record(name, args, kwargs, fresh)
        elif name not in _DESCRIBING:
            self._record(name, args, kwargs, [])
        return result

    def _record_call(self, key: CallKey, proceed: Forward) -> Any:
        given: dict[Any, Any] = {**dict(enumerate(proceed.args)), **proceed.keywords}
        traced = {k: self._values.get(x) if torch.is_tensor(x) else None for k, x in given.items()}
        call = ModuleCall(key, len(self.operations), traced)
        self._stack[-1].inner.append(call)
        self.calls_of.setdefault(key[-1][0], []).append(call)
        self._stack.append(call)
        result = map_tensors(self._record_return, proceed())
        self._stack.pop()
        call.stop, call.is_replaceable = len(self.operations), _is_plain(result)
        call.outputs = [self._values[tensor] for tensor in tensors_in(result)]
        call.result = map_tensors(self._value_of, result) if call.is_replaceable else None
        return result

    def _record_return(self, tensor: torch.Tensor) -> torch.Tensor:
        """Return an alias, so that a result differs from an input that is passed through."""
        self._is_recording = False
        alias = tensor.detach()
        self._record(RETURN, (tensor,), {}, [alias])
        self._is_recording = True
        return alias

    def _record(self, name: str, args: Any, kwargs: Any, made: list[torch.Tensor]) -> None:
        inputs = [self._value_of(tensor) for tensor in tensors_in((args, kwargs))]
        args, kwargs = map_tensors(self._value_of, (args, kwargs))
        sources = frozenset[str]().union(*(value.sources for value in inputs))
        outputs = [self._make(tensor, sources) for tensor in made]
        operation = TracedOp(len(self.operations), name, args, kwargs, inputs, outputs)
        self.operations.append(operation)
        for value in inputs:
            value.readers.append(operation)

    def _value_of(self, tensor: torch.Tensor) -> TracedTensor:
        return self._values.get(tensor) or self._make(tensor, frozenset())

    def _make(self, tensor: torch.Tensor, sources: frozenset[str]) -> TracedTensor:
        is_kept = not sources and tensor.numel() <= _MOST_CONSTANT_VALUES
        value = TracedTensor(tuple(tensor.shape), sources, tensor.detach() if is_kept else None)
        self._values[tensor] = value
        return value

    def _has_side_effects(self, call: ModuleCall) -> bool:
        return any(
            value.readers and value.readers[-1].time >= call.stop and value not in call.outputs
            for operation in self.operations[call.start : call.stop]
            for value in operation.outputs
        )


def _is_plain(result: Any) -> bool:
    if isinstance(result, tuple | list | dict):
        return all(map(_is_plain, result.values() if isinstance(result, dict) else result))
    return result is None or isinstance(result, torch.Tensor | int | float | str)
