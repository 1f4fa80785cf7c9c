"""The mask of a 4096×4096 weight at 80%, beside TF Model Optimization and torch.ao."""

import argparse
import functools
import multiprocessing
from collections.abc import Callable

import numpy as np

from benchmarks.timing import median_seconds, print_table, seconds

BLOCKS = [(1, 1), (4, 1), (4, 4), (16, 16)]
SPARSITY = 0.8

Block = tuple[int, int]
Times = dict[Block, dict[str, float]]


def random_weight(size: int) -> np.ndarray:
    return np.random.default_rng(0).standard_normal((size, size), np.float32)


def time_pruner(size: int) -> Times:
    import tensorflow as tf

    from pruner import compute_mask

    array = random_weight(size)
    tensor = tf.constant(array)
    times = {}
    for block in BLOCKS:
        mask = functools.partial(compute_mask, sparsity=SPARSITY, block=block)
        from_tensor, from_array = functools.partial(mask, tensor), functools.partial(mask, array)
        first = seconds(from_tensor)
        contenders = {"tensor": from_tensor, "array": from_array, "copy": array.copy}
        times[block] = median_seconds(contenders) | {"first": first}
        assert abs(np.mean(from_tensor()) - (1 - SPARSITY)) < 0.01
    return times


def tfmot_masker(weight: np.ndarray, block: Block) -> Callable[[], object]:
    import tensorflow as tf
    import tensorflow_model_optimization as tfmot
    from tensorflow_model_optimization.python.core.sparsity.keras.pruning_impl import Pruning

    variable = tf.Variable(weight)
    state = [(variable, tf.Variable(tf.ones_like(variable)), tf.Variable(0.0))]
    schedule = tfmot.sparsity.keras.ConstantSparsity(SPARSITY, begin_step=0, frequency=1)
    pruning = Pruning(lambda: tf.constant(0, tf.int64), state, schedule, block, "AVG")
    # The mask alone, in a graph, as it runs during training.
    return tf.function(lambda: pruning._maybe_update_block_mask(variable.read_value()))


def torch_masker(weight: np.ndarray, block: Block) -> Callable[[], object]:
    import torch
    from torch.ao.pruning import WeightNormSparsifier

    model = torch.nn.Sequential(torch.nn.Linear(*weight.shape, bias=False))
    model[0].weight.data = torch.tensor(weight.T.copy())
    sparsifier = WeightNormSparsifier(SPARSITY, block[::-1], block[0] * block[1], norm=1)
    sparsifier.prepare(model, [{"tensor_fqn": "0.weight"}])
    return sparsifier.step


def time_peer(masker: Callable[..., Callable[[], object]], size: int, rounds: int) -> Times:
    weight = random_weight(size)
    return {block: median_seconds({"peer": masker(weight, block)}, rounds) for block in BLOCKS}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=4096)
    parser.add_argument("--peer-rounds", type=int, default=3)
    parser.add_argument("--no-peers", action="store_true", help="time only pruner and the copy")
    options = parser.parse_args()
    maskers = {"TF Model Optimization": tfmot_masker, "torch.ao": torch_masker}
    maskers = {} if options.no_peers else maskers
    # A process each: importing TF Model Optimization switches a process to Keras 2.
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        ours = pool.apply(time_pruner, [options.size])
        peers = [
            pool.apply(time_peer, [masker, options.size, options.peer_rounds])
            for masker in maskers.values()
        ]

    def row(block: Block) -> list[str]:
        mine, theirs = ours[block], [peer[block]["peer"] for peer in peers]
        return [
            "×".join(map(str, block)),
            f"{mine['tensor'] * 1e3:.0f} ms",
            *(f"{time * 1e3:.0f} ms ({time / mine['tensor']:.0f}×)" for time in theirs),
            f"{mine['tensor'] / mine['copy']:.2f}",
            f"{mine['array'] * 1e3:.0f} ms",
            f"{mine['first'] * 1e3:.0f} ms",
        ]

    header = ["Block", "pruner", *maskers, "pruner ÷ copy"]
    print_table([*header, "From NumPy", "First call"], map(row, BLOCKS))


if __name__ == "__main__":
    main()
