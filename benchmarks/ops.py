"""Time the ops beside TensorFlow's own, on a GPU if there is one.

python -m benchmarks.ops [--rounds 15] [--memory]

On a CPU, --memory needs an allocator that keeps nothing for reuse, as `make bench-ops` sets up.
"""

import argparse
import concurrent.futures
import functools
import itertools
import time
from collections.abc import Callable, Iterator

import numpy as np
import psutil
import tensorflow as tf

from benchmarks.timing import median_seconds, print_table
from pruner import ops

Op = Callable[[tf.Tensor], tf.Tensor]
Call = Callable[[], object]

PATCHES = [  # Name, input shape, window, stride.
    ("2×48³×8, 3, 1", (2, 48, 48, 48, 8), 3, 1),
    ("1×128³×1, 16, 8", (1, 128, 128, 128, 1), 16, 8),
    ("1×128³×4, 16, 16", (1, 128, 128, 128, 4), 16, 16),
]


def native_patches(x: tf.Tensor, size: int, stride: int) -> tf.Tensor:
    return tf.extract_volume_patches(x, [1, *[size] * 3, 1], [1, *[stride] * 3, 1], "VALID")


def our_patches(x: tf.Tensor, size: int, stride: int) -> tf.Tensor:
    return ops.extract_volume_patches(x, size, stride, "VALID")


def tile_scatter_transpose(x: tf.Tensor, block: int = 4) -> tf.Tensor:
    """Block expansion by the method of tf.contrib's model pruning."""
    for _ in range(2):
        rows, columns = x.shape
        places = (np.arange(block)[:, None] + block * np.arange(rows)).reshape(-1, 1)
        x = tf.transpose(tf.scatter_nd(places, tf.tile(x, [block, 1]), [rows * block, columns]))
    return x


def traced(op: Op, x: tf.Tensor) -> Op:
    return tf.function(op, autograph=False).get_concrete_function(x)


def forward(op: Op, x: tf.Tensor, graph: bool) -> Call:
    return functools.partial(traced(op, x) if graph else op, x)


def backward(op: Op, x: tf.Tensor, graph: bool) -> Call:
    """The gradient alone: a graph drops the forward pass, which it does not need."""

    def record(x: tf.Tensor) -> Op:
        with tf.GradientTape(persistent=True) as tape:
            tape.watch(x)
            y = op(x)
        return lambda dy: tape.gradient(y, x, dy)

    return forward((lambda dy: record(x)(dy)) if graph else record(x), op(x), graph)


def comparisons() -> Iterator[tuple[str, Callable[[Op, tf.Tensor, bool], Call], tf.Tensor, Op, Op]]:
    """A name, what to time, the input, the peer and our op."""
    for label, direction in (("Patches", forward), ("Patches' gradient", backward)):
        for name, shape, size, stride in PATCHES:
            peer = functools.partial(native_patches, size=size, stride=stride)
            ours = functools.partial(our_patches, size=size, stride=stride)
            yield f"{label}: {name}", direction, tf.random.normal(shape), peer, ours
    matrix, column = tf.random.normal([1024, 1024]), tf.random.normal([4096, 1])
    expand = functools.partial(ops.expand_tensor, block_dims=[4, 4])
    yield "`expand_tensor`: 1024² by 4×4", forward, matrix, tile_scatter_transpose, expand
    peer, ours = (lambda x: tf.tile(x, [4, 4])), (lambda x: ops.tile(x, [4, 4]))
    yield "`tile`: 1024² by 4×4", forward, matrix, peer, ours
    square = [4096, 4096]
    peer, ours = (lambda x: tf.broadcast_to(x, square)), (lambda x: ops.expand_size(x, square))
    yield "`expand_size`: 4096×1 to 4096²", forward, column, peer, ours


def finished(call: Call) -> Call:
    return lambda: (call(), tf.test.experimental.sync_devices())


def peak_mebibytes(call: Call) -> int:
    """How far one call raises the memory in use: the GPU's, or else the resident set."""
    if tf.config.list_logical_devices("GPU"):
        before = tf.config.experimental.get_memory_info("GPU:0")["current"]
        tf.config.experimental.reset_memory_stats("GPU:0")
        call()
        return (tf.config.experimental.get_memory_info("GPU:0")["peak"] - before) >> 20
    process = psutil.Process()
    before = peak = process.memory_info().rss
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        result = pool.submit(call)
        while not result.done():
            peak = max(peak, process.memory_info().rss)
            time.sleep(0.0005)
        return (max(peak, process.memory_info().rss) - before) >> 20


def speed_rows(rounds: int) -> Iterator[list[str]]:
    for name, direction, x, peer, ours in comparisons():
        row = [name]
        for graph in (False, True):
            calls = {"peer": direction(peer, x, graph), "ours": direction(ours, x, graph)}
            np.testing.assert_allclose(calls["ours"]()[0], calls["peer"]()[0], 1e-4, 1e-4)
            calls = {who: finished(call) for who, call in calls.items()}
            theirs, mine = median_seconds(calls, rounds, warm_up=0).values()
            row += [f"{theirs * 1e3:.0f} → {mine * 1e3:.0f}", f"{theirs / mine:.2f}×"]
        yield row


def memory_rows() -> Iterator[list[object]]:
    for name, direction, x, peer, ours in comparisons():
        calls = [direction(op, x, False) for op in (peer, ours)]
        yield [name, *(min(peak_mebibytes(call) for _ in range(2)) for call in calls)]


def tracing_rows(rounds: int) -> Iterator[list[str]]:
    def trace(size: int) -> None:
        def gradient(x: tf.Tensor) -> tf.Tensor:
            return tf.gradients(our_patches(x, size, 1), x)

        volume = tf.TensorSpec([next(batches), 64, 64, 64, 1])
        tf.function(gradient, autograph=False).get_concrete_function(volume)

    batches = itertools.count(1)  # A new shape each time, so that nothing is reused.
    calls = {f"{size}³": functools.partial(trace, size) for size in (3, 32)}
    for window, seconds in median_seconds(calls, rounds).items():
        yield [window, f"{seconds * 1e3:.0f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--memory", action="store_true", help="measure the eager peak instead")
    arguments = parser.parse_args()
    if arguments.memory:
        print_table(["Op", "Peer's peak MiB", "pruner's"], memory_rows())
        return
    rounds = arguments.rounds
    print(f"On {tf.ones([1]).device}; each arrow leads from the peer to pruner.ops.\n")
    header = ["Op", "Eager ms", "Speed-up", "`tf.function` ms", "Speed-up"]
    print_table(["Window", "ms to trace patches and gradient"], tracing_rows(rounds))
    print_table(header, speed_rows(rounds))


if __name__ == "__main__":
    main()
