"""Decides how an eager call runs: compiled by XLA, as a shape-generic graph, or op by op."""

import functools
import itertools
import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar, cast

import tensorflow as tf

from pruner.ops._internals import tracing_for_xla as tracing_for_xla

Kernel = TypeVar("Kernel", bound=Callable[..., Any])

# Below this many elements, fusing saves less than a millisecond and compiling costs a hundred.
SMALLEST_COMPILED = 1 << 18
_CALLS_BEFORE_TRACING = 8
# Compiling a shape takes as long as this many elements take without it.
_REPAYING_ELEMENTS = 1 << 22
_may_compile = ContextVar("may_compile", default=True)


class Compilations:
    """The process's XLA programs. XLA never frees one, so their number is capped."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self._programs: dict[Hashable, Callable[..., Any]] = {}
        self._lock = threading.Lock()

    def __len__(self) -> int:
        return len(self._programs)

    def get(
        self, name: Hashable, body: Callable[..., Any], tensors: tuple[tf.Tensor, ...]
    ) -> Callable[..., Any] | None:
        """Return `body` compiled for such `tensors`, or None if that would pass the cap."""
        key = (name, tuple((t.dtype, tuple(t.shape)) for t in tensors))
        with self._lock:
            if key not in self._programs and len(self) < self.limit:
                # Concrete, or TensorFlow would take our programs for one that keeps retracing.
                function = tf.function(body, jit_compile=True, autograph=False)
                self._programs[key] = function.get_concrete_function(*tensors)
            return self._programs.get(key)


class DirectCalls:
    """Runs a graph as one eager op, at a quarter of the cost of calling it on a small tensor.

    Such a call has no gradient and its graph is never freed, so a process that takes no
    gradients opts in by setting how many graphs are `left` to be called this way.
    """

    left = 0

    def wrap(self, graph: Any) -> Any:
        if self.left <= 0:
            return graph
        self.left -= 1
        captured, types = graph.captured_inputs, [graph.output_dtypes]
        return lambda *xs: tf.raw_ops.PartitionedCall(args=[*xs, *captured], Tout=types, f=graph)[0]


compilations = Compilations(limit=512)
direct_calls = DirectCalls()


def fused(kernel: Kernel) -> Kernel:
    """Run `kernel(*tensors, **constants)` in the fastest way that its arguments allow.

    The kernel must accept unknown sizes, and its keyword arguments must be hashable. While a
    caller's graph is being traced, it simply becomes part of that graph.
    """

    @functools.wraps(kernel)
    def call(*tensors: tf.Tensor, **constants: Hashable) -> Any:
        if not tf.executing_eagerly():
            return kernel(*tensors, **constants)
        settings = tuple(constants.items())
        if _worth_compiling(tensors):
            program = compilations.get(
                (kernel, settings), lambda *args: kernel(*args, **constants), tensors
            )
            if program is not None:
                return program(*tensors)
        return _generic(kernel, settings, tuple((t.dtype, t.ndim) for t in tensors))(*tensors)

    return cast(Kernel, call)


@contextmanager
def expecting(elements: int) -> Iterator[None]:
    """Say how many elements, now and later, come in the shapes that this thread is about to use."""
    token = _may_compile.set(elements >= _REPAYING_ELEMENTS)
    try:
        yield
    finally:
        _may_compile.reset(token)


def _worth_compiling(tensors: tuple[tf.Tensor, ...]) -> bool:
    return _may_compile.get() and any(
        t.shape.num_elements() >= SMALLEST_COMPILED and t.dtype != tf.string for t in tensors
    )


@functools.lru_cache(maxsize=128)
def _generic(
    kernel: Callable[..., Any],
    settings: tuple[tuple[str, Hashable], ...],
    types_and_ranks: tuple[tuple[tf.DType, int], ...],
) -> Callable[..., Any]:
    """One graph for every shape, traced once it has been called often enough to repay that."""
    calls = itertools.count()

    def body(*tensors: tf.Tensor) -> Any:
        return kernel(*tensors, **dict(settings))

    @functools.cache
    def graph() -> Any:
        specs = [tf.TensorSpec([None] * rank, dtype) for dtype, rank in types_and_ranks]
        return direct_calls.wrap(tf.function(body, autograph=False).get_concrete_function(*specs))

    return lambda *tensors: (body if next(calls) < _CALLS_BEFORE_TRACING else graph())(*tensors)
