"""What the benchmarks of jobs share: a small job, and ways to run and to watch it."""

import subprocess
import sys
import time
from pathlib import Path

import httpx
import numpy as np
from safetensors.numpy import load_file, save_file

from benchmarks.api_client import HOST


def write_small_job(folder: Path, seed: int) -> Path:
    """Write a checkpoint of one 256×256 weight, and return a recipe that prunes half of it."""
    folder.mkdir()
    magnitudes = np.random.default_rng(seed).permutation(256 * 256).reshape(256, 256) + 1
    save_file({"fc.weight": magnitudes.astype(np.float32)}, folder / "in.safetensors")
    recipe = folder / "recipe.yaml"
    recipe.write_text("{input: in.safetensors, output: out.safetensors, sparsity: 0.5}")
    return recipe


def is_right(recipe: Path) -> bool:
    """Compare the output of a small job with NumPy's."""
    weight = load_file(recipe.with_name("in.safetensors"))["fc.weight"]
    pruned = load_file(recipe.with_name("out.safetensors"))["fc.weight"]
    return np.array_equal(pruned, weight * (weight > weight.size // 2))


def prune(recipe: Path, port: int | None = None, check: bool = True) -> None:
    """Run `pruner prune` in the recipe's folder, on the server at `port` if one is given."""
    command = [sys.executable, "-m", "pruner", "prune", recipe.name, "--force"]
    command += ["--server", f"http://{HOST}:{port}"] if port else []
    subprocess.run(command, cwd=recipe.parent, stdout=subprocess.DEVNULL, check=check)


def submit(client: httpx.Client, recipe: Path) -> str:
    """Post a recipe with the `in.safetensors` beside it, and return the job's path."""
    with recipe.with_name("in.safetensors").open("rb") as file:
        response = client.post("/v1/jobs", files={"recipe": recipe.read_bytes(), "file": file})
    return response.raise_for_status().headers["Location"]


def wait(client: httpx.Client, job: str, pause: float = 0.1) -> list[float]:
    """Poll a job until it has succeeded, and return the seconds that each request took."""
    latencies = []
    while True:
        start = time.perf_counter()
        status = client.get(job).json()
        latencies.append(time.perf_counter() - start)
        if status["state"] == "failed":
            raise SystemExit(status["error"])
        if status["state"] == "succeeded":
            return latencies
        time.sleep(pause)
