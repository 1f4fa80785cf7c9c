"""The same small jobs on a Ray cluster of one worker and of two, with one core for each worker."""

import argparse
import os
import tempfile
import time
from pathlib import Path

from benchmarks.api_client import SERVE, client_for, serving
from benchmarks.jobs_setup import is_right, submit, wait, write_small_job
from benchmarks.ray_cluster import ENVIRONMENT, local_cluster
from benchmarks.timing import print_table


def seconds_for(jobs: int, workers: int) -> float:
    """Return the time from the first upload until the last job has succeeded."""
    cores = sorted(os.sched_getaffinity(0))[:workers]
    with (
        tempfile.TemporaryDirectory() as name,
        local_cluster(workers, cores) as address,
        serving(*SERVE, f"--jobs-dir={name}/jobs", f"--ray={address}", **ENVIRONMENT) as server,
        client_for(server.port) as client,
    ):
        recipes = [write_small_job(Path(name, str(n)), seed=n) for n in range(jobs)]
        start = time.perf_counter()
        paths = [submit(client, recipe) for recipe in recipes]
        for path in paths:
            wait(client, path, pause=0.25)
        seconds = time.perf_counter() - start
        for recipe, path in zip(recipes, paths, strict=True):
            recipe.with_name("out.safetensors").write_bytes(client.get(f"{path}/output").content)
        if not all(map(is_right, recipes)):
            raise SystemExit("an output is wrong")
        return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=8)
    jobs = parser.parse_args().jobs
    one, two = (seconds_for(jobs, workers) for workers in (1, 2))
    print_table(
        ["Jobs", "One worker, s", "Two workers, s", "Times as fast"],
        [[jobs, f"{one:.1f}", f"{two:.1f}", f"{one / two:.2f}"]],
    )


if __name__ == "__main__":
    main()
