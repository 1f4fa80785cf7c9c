"""Measure the memory that reading the same number of samples takes, from a small and a large file.

Each file is read in a new process, through DistilBERT's or GPT-2's tokenizer. No model is loaded.
The Parquet file is one row group, which is the hardest case. Linux only.
"""

import argparse
import csv
import json
import re
import subprocess
import sys
import tempfile
import time
from itertools import islice
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

SMALL_BYTES = 2 * 10**6
ROW_CHARACTERS = 500
TOKENIZERS = {"logits": "distilbert/distilbert-base-uncased", "language": "openai-community/gpt2"}
# The file, the model's task and the number of samples.
CASES = {
    "CSV": ("rows.csv", "logits", 1024),
    "Parquet": ("rows.parquet", "logits", 1024),
    "JSONL": ("rows.jsonl", "logits", 1024),
    "Running text": ("running.txt", "language", 128),
}


def rows(size: int):
    """Yield distinct texts of random words, with a label, for about `size` bytes."""
    rng = np.random.default_rng(0)
    letters = rng.choice(list("etaoinshrdlu   "), 2**20 + ROW_CHARACTERS)
    text = "".join(letters)
    for number in range(size // ROW_CHARACTERS):
        start = number * 7919 % 2**20
        yield f"{number} {text[start : start + ROW_CHARACTERS]}", number % 2


def write(path: Path, size: int) -> None:
    if path.suffix == ".parquet":
        remaining, batches = rows(size), []
        while some := list(islice(remaining, 2**15)):
            batches.append(pa.record_batch(list(zip(*some, strict=True)), ["text", "label"]))
        table = pa.Table.from_batches(batches)
        pq.write_table(table, path, row_group_size=len(table), compression="none")
        return
    with path.open("w", newline="") as file:
        if path.suffix == ".csv":
            csv.writer(file).writerow(["text", "label"])
            csv.writer(file).writerows(rows(size))
        elif path.suffix == ".jsonl":
            file.writelines(json.dumps({"text": x, "label": y}) + "\n" for x, y in rows(size))
        else:
            file.writelines(text + "\n" for text, _ in rows(size))


def read(path: Path, task: str, count: int) -> None:
    """Read samples, and print the seconds that it took and the process's peak memory in MiB."""
    from transformers import AutoTokenizer

    from pruner.data import load_samples
    from pruner.data.runnable import InputSpec
    from pruner.recipes.data import Calibration

    tokenizer = AutoTokenizer.from_pretrained(TOKENIZERS[task])
    spec = InputSpec({"input_ids": "input_ids"}, tokenizer=tokenizer, most_tokens=512)
    model = SimpleNamespace(input_spec=spec, task=task)
    start = time.perf_counter()
    samples = load_samples(Calibration(data=path, samples=count), model, purpose="calibration")
    assert samples.count == count
    # Unlike getrusage, this does not start from the peak of the parent process.
    peak = re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    print(time.perf_counter() - start, int(peak[1]) / 1024)


def measure(case: str, size: int) -> tuple[float, float]:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, CASES[case][0])
        write(path, size)
        command = [sys.executable, "-m", __spec__.name, case, "--read", str(path)]
        seconds, peak = map(float, subprocess.check_output(command, text=True).split()[-2:])
    return seconds, peak


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES), help=f"of {list(CASES)}")
    parser.add_argument("--gigabytes", type=float, default=1, help="the size of the large file")
    parser.add_argument("--read", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.read:
        read(arguments.read, *CASES[arguments.cases[0]][1:])
        return
    large = f"{arguments.gigabytes:g} GB"
    print(f"| Data | Samples | Peak MiB, 2 MB | Peak MiB, {large} | More | Seconds, {large} |")
    print("|---|---|---|---|---|---|")
    for case in arguments.cases:
        _, small = measure(case, SMALL_BYTES)
        seconds, peak = measure(case, int(arguments.gigabytes * 10**9))
        cells = f"{small:,.0f} | {peak:,.0f} | {peak - small:.0f} | {seconds:.0f}"
        print(f"| {case} | {CASES[case][2]:,} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
