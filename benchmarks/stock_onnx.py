"""The accuracy and speed of text classifiers' .onnx files, with only ONNX Runtime and a tokenizer.

    python -m benchmarks.stock_onnx tokenizer.json dev.jsonl dense.onnx small.onnx --threads 2

Each line of the data has a `text` and a `label`. Speeds are against the first file. They are timed
on the data's own batches, or with `--length` on batches of exactly that many tokens.
"""

import argparse
import json
import statistics
import time
from pathlib import Path

import numpy as np
import onnxruntime
from tokenizers import Tokenizer

from benchmarks.timing import print_table

FIELDS = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}
TIMED_BATCHES = 8


def open_session(path, threads):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    return onnxruntime.InferenceSession(path, options)


def read_batches(tokenizer_file, data, size, length=None):
    """Return batches of texts of similar length, and the labels in the same order."""
    tokenizer = Tokenizer.from_file(str(tokenizer_file))
    tokenizer.no_padding()
    rows = [json.loads(line) for line in Path(data).read_text().splitlines()]
    rows.sort(key=lambda row: len(tokenizer.encode(row["text"])))
    tokenizer.enable_padding(length=length)
    tokenizer.enable_truncation(length or 512)
    batches = []
    for start in range(0, len(rows), size):
        encoded = tokenizer.encode_batch([row["text"] for row in rows[start : start + size]])
        batches.append({n: np.int64([getattr(e, f) for e in encoded]) for n, f in FIELDS.items()})
    return batches, [row["label"] for row in rows]


def run(session, batch):
    return session.run(None, {entry.name: batch[entry.name] for entry in session.get_inputs()})[0]


def accuracy(session, batches, labels):
    guesses = np.concatenate([run(session, batch).argmax(axis=-1) for batch in batches])
    return float(np.mean(guesses == labels))


def batch_seconds(sessions, batches, rounds):
    """Return each session's median time for a batch. They take turns on evenly spaced batches."""
    step = max(len(batches) // TIMED_BATCHES, 1)
    chosen, times = batches[step // 2 :: step], [[] for _ in sessions]
    for _ in range(rounds + 1):
        for session, found in zip(sessions, times, strict=True):
            time.sleep(0.1)  # The threads of the session before spin for a moment.
            start = time.perf_counter()
            for batch in chosen:
                run(session, batch)
            found.append((time.perf_counter() - start) / len(chosen))
    return [statistics.median(found[1:]) for found in times]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tokenizer", type=Path)
    parser.add_argument("data", type=Path)
    parser.add_argument("files", type=Path, nargs="+")
    parser.add_argument("--batch", type=int, default=32)
    parser.add_argument("--length", type=int)
    parser.add_argument("--threads", type=int, default=0, help="0 is the runtime's default.")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()

    sessions = [open_session(path, options.threads) for path in options.files]
    batches, labels = read_batches(options.tokenizer, options.data, options.batch)
    timed, _ = read_batches(options.tokenizer, options.data, options.batch, options.length)
    times = batch_seconds(sessions, timed, options.rounds)
    results = [
        {
            "file": path.name,
            "size": path.stat().st_size,
            "accuracy": accuracy(session, batches, labels),
            "seconds": seconds,
            "times_faster": times[0] / seconds,
        }
        for path, session, seconds in zip(options.files, sessions, times, strict=True)
    ]
    if options.json:
        print(json.dumps(results))
    else:
        print_results(results)


def print_results(results):
    print_table(
        ["File", "Size", "Accuracy", "Time for a batch", "Times as fast"],
        [
            [
                result["file"],
                f"{result['size'] / 1e6:.1f} MB",
                f"{result['accuracy']:.1%}",
                f"{result['seconds'] * 1000:.1f} ms",
                f"{result['times_faster']:.2f}",
            ]
            for result in results
        ],
    )


if __name__ == "__main__":
    main()
