"""Timing and tables shared by the benchmarks."""

import itertools
import statistics
import time
from collections.abc import Callable, Iterable, Mapping, Sequence


def median_seconds(
    contenders: Mapping[str, Callable[[], object]], rounds: int = 9, warm_up: int = 1
) -> dict[str, float]:
    """Time the contenders in turns, so that a change in the machine's load hits all alike."""
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(warm_up + rounds):
        for name, run in contenders.items():
            samples[name].append(seconds(run))
    return {name: statistics.median(times[warm_up:]) for name, times in samples.items()}


def seconds(run: Callable[[], object]) -> float:
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print Markdown, ready for the docs."""
    for row in itertools.chain([header, ["---"] * len(header)], rows):
        print("| " + " | ".join(map(str, row)) + " |", flush=True)
    print()
