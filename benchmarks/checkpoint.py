"""Time and memory of pruning a safetensors file, beside copying it and a torch.ao script.

    python -m benchmarks.checkpoint [MODEL ...] [--gigabytes 0.5 5] [--rounds 3] [--torch]

Each run has a process of its own. Its clock starts after the imports, and stops once the output
is on the disk. The input is in the page cache for all alike. Memory is read from Linux's /proc.
"""

import argparse
import multiprocessing
import os
import re
import shutil
import statistics
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.timing import print_table, seconds
from pruner.formats import locate
from pruner.formats.safetensors.header import read_header, write_header

SIDE = 4096
SPARSITY, BLOCK = 0.8, (4, 4)
MIB = 1 << 20

Job = Callable[[Path, Path], object]


def copy_and_sync() -> Job:
    return lambda source, output: sync(shutil.copyfile(source, output))


def pruner_job(allocation: str, block: object = BLOCK, ray: str | None = None) -> Job:
    import tensorflow as tf

    import pruner.workflows.writing

    tf.function(tf.abs, jit_compile=True)(1.0)  # Loading the compiler is part of start-up.
    recipe = pruner.Recipe(sparsity=SPARSITY, block=block, allocation=allocation)
    return partial(pruner.prune_checkpoint, recipe=recipe, ray=ray)


def torch_job() -> Job:
    from benchmarks import torch_ao

    def prune(source: Path, output: Path) -> None:
        torch_ao.prune(source, output)
        sync(output)

    return prune


def sync(path: Path) -> None:
    with path.open("rb") as file:
        os.fsync(file.fileno())


def status_mib(field: str) -> float:
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def measure(start_up: Callable[[], Job], source: Path, output: Path) -> tuple[float, float, float]:
    """Return the seconds, the memory after start-up, and the peak memory."""
    job = start_up()
    own = status_mib("VmRSS")
    return seconds(lambda: job(source, output)), own, status_mib("VmHWM")


def measure_apart(start_up: Callable[[], Job], source: Path, output: Path):
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(measure, (start_up, source, output))


def write_sample(path: Path, gigabytes: float, seed: int = 0, dtype: str = "float32") -> Path:
    weight = np.random.default_rng(seed).standard_normal((SIDE, SIDE), np.float32).astype(dtype)
    count = max(1, round(gigabytes * 1e9 / weight.nbytes))
    names = [f"layers.{seed}.{n}.weight" for n in range(count)]
    with path.open("wb") as file:
        write_header(file, [(name, weight.shape, weight.dtype) for name in names], {})
        for number in range(len(names)):
            file.write((weight * (1 + number / 1000)).astype(dtype).view(np.uint8))
    sync(path)
    return path


def compare(source: Path, output: Path, contenders: dict[str, Callable[[], Job]], rounds: int):
    shutil.copyfile(source, os.devnull)  # Fills the page cache.
    samples = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, start_up in contenders.items():
            samples[name].append(measure_apart(start_up, source, output))
            output.unlink()
            os.sync()
    medians = {n: [*map(statistics.median, zip(*s, strict=True))] for n, s in samples.items()}
    largest = max(array.nbytes for array in read_header(source).arrays.values()) / MIB
    print(
        f"{source.name}: {source.stat().st_size / 1e9:.2f} GB, largest tensor {largest:.0f} MiB\n"
    )
    print_table(
        ["", "Seconds", "× copy", "MiB at start", "Peak MiB", "Growth ÷ largest tensor"],
        [
            [
                name,
                f"{time:.2f}",
                f"{time / medians['copy and sync'][0]:.1f}",
                f"{own:.0f}",
                f"{peak:.0f}",
                f"{(peak - own) / largest:.1f}",
            ]
            for name, (time, own, peak) in medians.items()
        ],
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="*", help="safetensors files, or hf://org/name")
    parser.add_argument("--gigabytes", nargs="*", type=float, default=[], help="random files")
    parser.add_argument("--dtype", default="float32", help="of the random files")
    parser.add_argument("--block", default=BLOCK, help="such as 1x1")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--torch", action="store_true", help="also run torch.ao, on GPT-2")
    arguments = parser.parse_args()
    contenders = {
        "copy and sync": copy_and_sync,
        "pruner": partial(pruner_job, "uniform", arguments.block),
        "pruner, global": partial(pruner_job, "global", arguments.block),
    }
    if arguments.torch:
        contenders["torch.ao"] = torch_job
    with tempfile.TemporaryDirectory() as name:
        sample, output = Path(name, "random.safetensors"), Path(name, "output.safetensors")
        run = partial(compare, output=output, contenders=contenders, rounds=arguments.rounds)
        for model in arguments.models:
            source = locate(model)
            print(model)
            run(source / "model.safetensors" if source.is_dir() else source)
        for gigabytes in arguments.gigabytes:
            run(write_sample(sample, gigabytes, dtype=arguments.dtype))


if __name__ == "__main__":
    main()
