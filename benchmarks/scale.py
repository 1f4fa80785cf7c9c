"""A sharded checkpoint on one Ray worker and on two, beside a local run and a copy.

A worker has one core. Each run has a driver process of its own, whose clock includes joining the
cluster and starting the workers. Linux only; it needs twice the checkpoint's size in TMPDIR.
"""

import argparse
import json
import os
import shutil
import tempfile
from contextlib import nullcontext
from functools import partial
from pathlib import Path

from benchmarks.checkpoint import Job, measure_apart, pruner_job, sync, write_sample
from benchmarks.ray_cluster import ENVIRONMENT, local_cluster
from benchmarks.timing import print_table
from pruner.formats.safetensors.header import read_header

SHARD_GIGABYTES = 0.5


def write_model(folder: Path, gigabytes: float) -> Path:
    folder.mkdir()
    weight_map = {}
    for number in range(round(gigabytes / SHARD_GIGABYTES)):
        shard = write_sample(folder / f"{number}.safetensors", SHARD_GIGABYTES, seed=number)
        weight_map |= dict.fromkeys(read_header(shard).arrays, shard.name)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    return folder


def copy_and_sync() -> Job:
    return partial(shutil.copytree, copy_function=lambda *paths: sync(Path(shutil.copy(*paths))))


def rows(source: Path, output: Path):
    gigabytes = sum(path.stat().st_size for path in source.iterdir()) / 1e9

    def cells(start_up):
        time, _, peak = measure_apart(start_up, source, output)
        shutil.rmtree(output)
        os.sync()
        return [f"{time:.1f}", f"{gigabytes / time:.2f}", f"{peak:.0f}"]

    yield [f"{gigabytes:.1f}", "Copy and sync", *cells(copy_and_sync)[:2], *[""] * 4]
    cores = sorted(os.sched_getaffinity(0))
    for name, workers in {"Local": 0, "Ray, one worker": 1, "Ray, two workers": 2}.items():
        with local_cluster(workers, cores[:workers]) if workers else nullcontext() as address:
            jobs = [partial(pruner_job, kind, ray=address) for kind in ("uniform", "global")]
            yield [f"{gigabytes:.1f}", name, *(cell for job in jobs for cell in cells(job))]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gigabytes", nargs="+", type=float, default=[1, 11])
    os.environ.update(ENVIRONMENT)
    for gigabytes in parser.parse_args().gigabytes:
        with tempfile.TemporaryDirectory() as name:
            source = write_model(Path(name, "model"), gigabytes)
            figures = ["GB/s", "Driver MiB"]
            header = ["GB", "Run", "Uniform, s", *figures, "Global, s", *figures]
            print_table(header, rows(source, Path(name, "output")))


if __name__ == "__main__":
    main()
