"""Run what stablehlo_export wrote on JAX's default device, check it, and report bandwidth.

python stablehlo_run.py FOLDER [--rounds 9]

This file stands alone: it needs only JAX and NumPy. Bandwidth counts each input that the program
reads, and its output, once.
"""

import argparse
import json
import re
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

VERSION = 1
SAMPLES = 1 << 16


def make_inputs(specs: list[dict]) -> list[np.ndarray]:
    generator = np.random.RandomState(0)  # The one generator whose stream NumPy keeps stable.
    values = [generator.uniform(-1, 1, spec["shape"]) for spec in specs]
    return [
        value > 0 if spec["dtype"] == "bool" else value.astype(spec["dtype"])
        for value, spec in zip(values, specs, strict=True)
    ]


def summarise(result: np.ndarray) -> dict[str, np.ndarray]:
    """The shape, a sample of the values (all, if they are few) and the norm of the whole."""
    flat = result.ravel().astype(np.float64)
    places = np.random.RandomState(0).randint(flat.size, size=SAMPLES)
    sample = flat if flat.size <= SAMPLES else flat[places]
    return {"shape": np.array(result.shape), "sample": sample, "norm": np.linalg.norm(flat)}


def agrees(result: np.ndarray, expected_file: Path) -> bool:
    actual = summarise(result)
    with np.load(expected_file) as expected:
        return np.array_equal(actual["shape"], expected["shape"]) and all(
            np.abs(actual[key] - expected[key]).max() <= 1e-4 * np.abs(expected[key]).max()
            for key in ("sample", "norm")
        )


def bytes_read(text: str, inputs: list[np.ndarray]) -> int:
    """A linear op's gradient never reads the op's input, which its program only declares."""
    main_function = text[text.index("@main") :].split("func.func")[0]
    uses = [len(re.findall(rf"%arg{i}\b", main_function)) for i in range(len(inputs))]
    return sum(array.nbytes for array, count in zip(inputs, uses, strict=True) if count > 1)


def median_seconds(call: Callable[[], object], rounds: int) -> float:
    times = []
    for _ in range(rounds + 1):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:])


def run(folder: Path, rounds: int) -> bool:
    """Print a Markdown table, and return whether every result was right."""
    import jax  # Here, so that the exporter can share this file's helpers without JAX.
    import jax.extend

    manifest = json.loads((folder / "manifest.json").read_text())
    if manifest["version"] != VERSION:
        sys.exit(f"{folder} is of version {manifest['version']}; this script reads {VERSION}")
    device = jax.devices()[0]
    options = jax.extend.backend.get_compile_options(num_replicas=1, num_partitions=1)
    copy = jax.jit(jax.numpy.copy)

    def measure(name: str, specs: list[dict]) -> bool:
        text, inputs = (folder / f"{name}.mlir").read_text(), make_inputs(specs)
        program = device.client.compile_and_load(text, [device], options)
        on_device = jax.device_put(inputs, device)
        result = np.asarray(program.execute(on_device)[0])
        right = agrees(result, folder / f"{name}.npz")
        moved = bytes_read(text, inputs) + result.nbytes
        seconds = median_seconds(lambda: program.execute(on_device)[0].block_until_ready(), rounds)
        source = jax.device_put(np.ones(moved // 2, np.uint8), device)
        copy_seconds = median_seconds(lambda: copy(source).block_until_ready(), rounds)
        print(
            f"| {name} | {'right' if right else 'WRONG'} | {seconds * 1e3:.2f} "
            f"| {moved / seconds / 1e9:.1f} | {moved / copy_seconds / 1e9:.1f} |",
            flush=True,
        )
        return right

    print(f"On {device.device_kind}, with JAX {jax.__version__}.\n")
    print("| Program | Result | ms | GB/s | GB/s of a copy |\n" + "| --- " * 5 + "|")
    verdicts = [measure(name, specs) for name, specs in manifest["programs"].items()]
    return all(verdicts)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--rounds", type=int, default=9)
    arguments = parser.parse_args()
    sys.exit(0 if run(arguments.folder, arguments.rounds) else 1)


if __name__ == "__main__":
    main()
