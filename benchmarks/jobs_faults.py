"""Small jobs from several `pruner prune --server` at once, while servers and workers are killed."""

import argparse
import random
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil

from benchmarks.api_client import SERVE, client_for, serving
from benchmarks.jobs_setup import is_right, prune, write_small_job
from benchmarks.timing import print_table


def workers_in(folder: Path) -> list[psutil.Process]:
    """Return the workers of this folder's jobs, whichever server started them."""
    commands = ((p, " ".join(p.info["cmdline"] or ())) for p in psutil.process_iter(["cmdline"]))
    return [p for p, command in commands if "jobs.worker" in command and str(folder) in command]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in {"jobs": 40, "clients": 8, "server-kills": 3, "worker-kills": 10}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    options, chance = parser.parse_args(), random.Random(0)
    faults = ["server"] * options.server_kills + ["worker"] * options.worker_kills
    chance.shuffle(faults)
    start, killed = time.perf_counter(), []

    with ExitStack() as stack:
        root = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        folder = root / "jobs"
        recipes = [write_small_job(root / str(n), seed=n) for n in range(options.jobs)]
        server = stack.enter_context(serving(*SERVE, f"--jobs-dir={folder}"))
        port, pool = server.port, stack.enter_context(ThreadPoolExecutor(options.clients))
        runs = [pool.submit(prune, recipe, port, check=False) for recipe in recipes]
        while not all(run.done() for run in runs):
            time.sleep(chance.uniform(0, 2))
            # The faults are spread over the run: each waits for its share of the jobs.
            share_done = sum(run.done() for run in runs) / len(runs)
            is_due = len(killed) < len(faults) and len(killed) <= share_done * len(faults) * 1.2
            if not (is_due and (workers := workers_in(folder))):
                continue
            if (fault := faults[len(killed)]) == "server":
                server.process.kill()
                server.process.wait()
                command = (*SERVE, f"--jobs-dir={folder}", f"--port={port}")
                server = stack.enter_context(serving(*command))
            else:
                with suppress(psutil.NoSuchProcess):
                    chance.choice(workers).kill()
            killed.append(fault)

        written = [recipe for recipe in recipes if recipe.with_name("out.safetensors").exists()]
        with client_for(port) as client:
            jobs = client.get("/v1/jobs").json()
            left = [*folder.glob("*/attempt-*"), *folder.glob("*/uploads"), *root.glob("*/.*")]
            processes = workers_in(folder)
            for job in jobs:
                client.delete(f"/v1/jobs/{job['id']}")
        left += [path for path in folder.iterdir() if not path.name.startswith("pruner-jobs.")]
        figures = {
            "Jobs sent": len(recipes),
            "Jobs on the server": len(jobs),
            "Servers killed": killed.count("server"),
            "Workers killed": killed.count("worker"),
            "Lost": len(recipes) - len(written),
            "Wrong": sum(not is_right(recipe) for recipe in written),
            "Processes left": len(processes),
            "Files left": len(left),
            "Seconds": round(time.perf_counter() - start),
        }
    print_table(list(figures), [list(figures.values())])


if __name__ == "__main__":
    main()
