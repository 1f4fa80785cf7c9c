"""Decides whether a block-sparse layer is faster than the dense one: by a rule, or by timing."""

import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from time import perf_counter

import keras
import tensorflow as tf

# From benchmarks/block_sparse_layers.py. Each gathered input serves one block's outputs, so narrow
# blocks spend their saving on copies; small layers spend it on running more ops.
_MIN_BLOCK_WIDTH = 16
_MIN_SPARSITY_BY_WEIGHTS = {512 * 512: 0.87, 768 * 768: 0.78}
# Below these, the copies outweigh the saving even in a wide layer, so it is not timed.
_MIN_TIMED_BLOCK_WIDTH, _MIN_TIMED_SPARSITY = 4, 0.45

_MIN_GAIN = 1.15
"""The margin covers noise, and the fusions with neighbouring ops that a dense layer may lose."""
_ROUNDS, _TURN_SECONDS = 7, 0.005


def why_no_gain(weights: int, sparsity: float, block_width: int, will_be_timed: bool) -> str | None:
    """Return why a layer of this size and block sparsity is not worth converting, if it is not."""
    min_width = _MIN_TIMED_BLOCK_WIDTH if will_be_timed else _MIN_BLOCK_WIDTH
    limits = {0: _MIN_TIMED_SPARSITY} if will_be_timed else _MIN_SPARSITY_BY_WEIGHTS
    needed = min((share for size, share in limits.items() if weights >= size), default=None)
    if block_width < min_width:
        return f"its blocks span fewer than {min_width} outputs"
    if needed is None:
        return f"it has fewer than {min(limits):,} weights"
    if round(sparsity, 2) < needed:
        return f"less than {needed:.0%} of it is zero blocks"
    return None


@dataclass(frozen=True)
class Timing:
    """The seconds that a layer takes in a `tf.function`, without XLA and with it."""

    dense: tuple[float, float]
    sparse: tuple[float, float]

    @property
    def times_faster(self) -> float:
        """The gain with each side at its best."""
        return min(self.dense) / min(self.sparse)

    def why_no_gain(self) -> str | None:
        """Return why the layer is not worth converting, if it is not."""
        if self.times_faster < _MIN_GAIN:
            return f"on these samples it would be less than {_MIN_GAIN} times as fast"
        for mode, dense, sparse in zip(("without", "with"), self.dense, self.sparse, strict=True):
            if sparse > dense:
                return f"on these samples it would be slower {mode} XLA"
        return None


def time_layers(dense: keras.Layer, sparse: keras.Layer, shapes: Sequence[Sequence[int]]) -> Timing:
    """Time both layers on one input of each of `shapes`, in turns, so that load slows all alike."""
    generator = tf.random.Generator.from_seed(0)
    inputs = [tf.cast(generator.normal(shape), dense.compute_dtype) for shape in shapes]
    calls = [_traced(layer, inputs, xla) for layer in (dense, sparse) for xla in (False, True)]
    rounds = [[_best_seconds(call) for call in calls] for _ in range(_ROUNDS)]
    seconds = [statistics.median(times) for times in zip(*rounds, strict=True)]
    return Timing((seconds[0], seconds[1]), (seconds[2], seconds[3]))


def _traced(layer: keras.Layer, inputs: list[tf.Tensor], xla: bool) -> Callable[[], None]:
    function = tf.function(lambda xs: [layer(x) for x in xs], jit_compile=xla, autograph=False)
    concrete = function.get_concrete_function(inputs)

    def call() -> None:
        if "CPU" not in concrete(inputs)[0].device:  # A GPU returns before it has finished.
            tf.test.experimental.sync_devices()

    call()  # The first call optimises or compiles the graph.
    return call


def _best_seconds(call: Callable[[], None]) -> float:
    times: list[float] = []
    while sum(times) < _TURN_SECONDS:
        start = perf_counter()
        call()
        times.append(perf_counter() - start)
    return min(times)
