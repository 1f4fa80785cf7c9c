"""Decides how an eager call runs: compiled by XLA, as a shape-generic graph, or op by op."""

import functools
import itertools
import threading
from collections.abc import Callable, Hashable, Iterator
from typing import Any, TypeVar, cast

import tensorflow as tf

Kernel = TypeVar("Kernel", bound=Callable[..., Any])

# Below this many elements, fusing saves less than a millisecond and compiling costs a hundred.
SMALLEST_COMPILED = 1 << 18
_CALLS_BEFORE_TRACING = 8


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


def fused(kernel: Kernel, repaid_by: int = 0) -> Kernel:
    """Run `kernel(*tensors, **constants)` in the fastest way that its arguments allow.

    The kernel must accept unknown sizes, and its keyword arguments must be hashable. While a
    caller's graph is being traced, it simply becomes part of that graph. A shape is compiled
    once its calls have brought `repaid_by` elements in all.
    """

    @functools.wraps(kernel)
    def call(*tensors: tf.Tensor, **constants: Hashable) -> Any:
        if not tf.executing_eagerly():
            return kernel(*tensors, **constants)
        settings = tuple(constants.items())
        name, size = (kernel, settings), _compilable_size(tensors)
        if size and size * next(_calls(name, tuple(tuple(t.shape) for t in tensors))) >= repaid_by:
            program = compilations.get(name, lambda *args: kernel(*args, **constants), tensors)
            if program is not None:
                return program(*tensors)
        return _generic(kernel, settings, tuple((t.dtype, t.ndim) for t in tensors))(*tensors)

    return cast(Kernel, call)


def _compilable_size(tensors: tuple[tf.Tensor, ...]) -> int:
    """The elements of the largest tensor, or 0 if it is too small ever to be compiled for."""
    size = max((t.shape.num_elements() for t in tensors if t.dtype != tf.string), default=0)
    return size if size >= SMALLEST_COMPILED else 0


@functools.lru_cache(maxsize=1024)
def _calls(name: Hashable, shapes: Hashable) -> Iterator[int]:
    return itertools.count(1)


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
