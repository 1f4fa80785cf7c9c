"""Export each op and gradient, and the mask's pooling and expansion, as StableHLO.

python -m benchmarks.stablehlo_export FOLDER [--side 64]

`stablehlo_run.py` runs the folder on any device. To keep the folder small, it holds a sample of
what TensorFlow computed without XLA, and the runner makes the same inputs from a seed.
"""

import argparse
import json
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import tensorflow as tf

from benchmarks.stablehlo_run import VERSION, make_inputs, summarise
from pruner import ops
from pruner.masks.blocks import expand_blocks, score_blocks
from pruner.weights.layout import Grid

Program = tuple[Callable[..., tf.Tensor], list[tf.TensorSpec]]


def floats(*shapes: list[int]) -> list[tf.TensorSpec]:
    return [tf.TensorSpec(shape) for shape in shapes]


def op_programs(side: int) -> dict[str, Program]:
    """Volumes are `side` long, and the largest matrices `side` squared."""
    n = side * side
    large, small, volume = [n, n], [n // 4, n // 4], [1, side, side, side, 4]
    window = {"ksizes": 3, "strides": 2, "padding": "SAME", "rates": 2}
    patches = [1, *[-(-side // 2)] * 3, 27 * 4]
    return {
        "tile": (lambda x: ops.tile(x, [4, 4]), floats(small)),
        "tile_axis": (lambda x: ops.tile_axis(x, 16, -1), floats(small)),
        "expand_tensor": (lambda x: ops.expand_tensor(x, [4, 4]), floats(small)),
        "expand_size": (lambda x: ops.expand_size(x, large), floats([n, 1])),
        "kronecker_product": (ops.kronecker_product, floats([side, side], [side, side])),
        "block_pool_mean": (lambda x: ops.block_pool(x, [4, 4], "mean"), floats(large)),
        "block_pool_max": (lambda x: ops.block_pool(x, [4, 4], "max"), floats(large)),
        "block_pool_l2": (lambda x: ops.block_pool(x, [4, 4], "l2"), floats(large)),
        "extract_volume_patches": (
            lambda x: ops.extract_volume_patches(x, **window),
            floats(volume),
        ),
        "fold_volume_patches": (
            lambda y: ops.fold_volume_patches(y, volume, **window, reduce="mean"),
            floats(patches),
        ),
    }


def gradient_program(op: Callable[..., tf.Tensor], specs: list[tf.TensorSpec]) -> Program:
    def gradient(dy: tf.Tensor, *inputs: tf.Tensor) -> tf.Tensor:
        with tf.GradientTape() as tape:
            tape.watch(inputs)
            y = op(*inputs)
        return tf.concat([tf.reshape(dx, [-1]) for dx in tape.gradient(y, inputs, dy)], 0)

    output = tf.function(op, autograph=False).get_concrete_function(*specs).output_shapes
    return gradient, [tf.TensorSpec(output), *specs]


def programs(side: int) -> Iterator[tuple[str, Program]]:
    for name, program in op_programs(side).items():
        yield name, program
        yield f"{name}_gradient", gradient_program(*program)
    shape = [side * side] * 2
    grid = Grid.over(tuple(shape), "io", (4, 4))
    yield "mask_pooling", (lambda w: score_blocks(w, grid, "mean", "weights"), floats(shape))
    kept = tf.TensorSpec(grid.shape, tf.bool)
    yield "mask_expansion", (lambda kept: expand_blocks(kept, tf.zeros(shape), grid), [kept])


def export(folder: Path, side: int) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    manifest = {}
    for name, (function, specs) in programs(side):
        manifest[name] = [{"shape": list(s.shape), "dtype": s.dtype.name} for s in specs]
        inputs = [tf.constant(array) for array in make_inputs(manifest[name])]
        compiled = tf.function(function, jit_compile=True, autograph=False)
        text = compiled.experimental_get_compiler_ir(*inputs)(stage="stablehlo")
        (folder / f"{name}.mlir").write_text(text)
        graph = tf.function(function, autograph=False).get_concrete_function(*specs)
        np.savez(folder / f"{name}.npz", **summarise(graph(*inputs).numpy()))
    (folder / "manifest.json").write_text(json.dumps({"version": VERSION, "programs": manifest}))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--side", type=int, default=64, help="an even size that scales all inputs")
    arguments = parser.parse_args()
    export(arguments.folder, arguments.side)


if __name__ == "__main__":
    main()
