"""What a job costs: its time over a local run, the server's memory, and the latency of a status."""

import argparse
import re
import tempfile
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from benchmarks.api_client import SERVE, Server, client_for, serving
from benchmarks.jobs_setup import prune, submit, wait, write_small_job
from benchmarks.timing import median_seconds, print_table


def write_keras_job(folder: Path) -> Path:
    import keras

    folder.mkdir()
    layers = [keras.layers.Dense(units, "relu") for units in (512, 512, 10)]
    keras.Sequential([keras.Input([256]), *layers]).save(folder / "in.keras")
    np.savez(folder / "x.npz", np.random.default_rng(0).random((2048, 256), np.float32))
    recipe = folder / "recipe.yaml"
    recipe.write_text(
        "{input: in.keras, output: out.keras, shrink: 0.25, calibration: {data: x.npz}}"
    )
    return recipe


def extra_time(server: Server, recipes: dict[str, Path], rounds: int) -> None:
    rows = []
    for name, recipe in recipes.items():
        runs = {"local": lambda r=recipe: prune(r), "job": lambda r=recipe: prune(r, server.port)}
        local, job = median_seconds(runs, rounds, warm_up=0).values()
        rows.append([name, f"{local:.1f}", f"{job:.1f}", f"{job - local:.1f}"])
    print_table(["Recipe", "Local, s", "With `--server`, s", "Extra, s"], rows)


def large_job(server: Server, folder: Path, gigabytes: float) -> None:
    recipe = write_small_job(folder, seed=0)
    weight = np.random.default_rng(0).standard_normal((2048, 2048), np.float32)
    count = int(np.ceil(gigabytes * 1e9 / weight.nbytes))
    save_file({f"fc{n}.weight": weight for n in range(count)}, folder / "in.safetensors")

    process = Path("/proc", str(server.process.pid))

    def peak_mib() -> float:
        return int(re.search(r"VmHWM:\s*(\d+)", (process / "status").read_text())[1]) / 1024

    (process / "clear_refs").write_text("5")  # Resets the peak to the present size.
    before = peak_mib()
    with client_for(server.port) as client:
        job = submit(client, recipe)
        milliseconds = 1000 * np.array(wait(client, job, pause=0.01))
        with client.stream("GET", f"{job}/output") as response:
            size = sum(map(len, response.raise_for_status().iter_raw()))
    print_table(
        ["Upload and download, GB", "Server before, MiB", "Its peak rises by, MiB"],
        [[f"{size / 1e9:.2f}", f"{before:.0f}", f"{peak_mib() - before:.0f}"]],
    )
    print_table(
        ["Status requests", "Median, ms", "99th percentile, ms", "Slowest, ms"],
        [[milliseconds.size, *(f"{ms:.1f}" for ms in np.percentile(milliseconds, [50, 99, 100]))]],
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gigabytes", type=float, default=1)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    with (
        tempfile.TemporaryDirectory() as name,
        serving(*SERVE, f"--jobs-dir={name}/jobs") as server,
    ):
        large_job(server, Path(name, "large"), options.gigabytes)
        recipes = {
            "One tensor, by magnitude": write_small_job(Path(name, "small"), seed=0),
            "A Keras model, shrunk with calibration": write_keras_job(Path(name, "keras")),
        }
        extra_time(server, recipes, options.rounds)


if __name__ == "__main__":
    main()
