"""Measures how fast models run, as a plain loop over the same batches would see it.

Models are timed in rounds. In each round every model gets one turn, in which it runs the same
batches one after another, so that a change in the machine's load slows all of them alike.
"""

from collections.abc import Sequence
from time import perf_counter, process_time, sleep

import numpy as np
from numpy.typing import NDArray

from pruner.data.batches import Batch
from pruner.data.disk_list import DiskList
from pruner.data.request import TOKENS
from pruner.data.runnable import Inputs, Runnable
from pruner.reporting.comparison import Speedup

_MAX_BATCHES = 16
_MIN_ROUNDS, _USUAL_ROUNDS, _MAX_ROUNDS = 2, 5, 25
_TARGET_STANDARD_ERROR = 0.01
_MIN_TURN_SECONDS = 0.02
"""A quick model repeats its batches, so that cold caches at the start of a turn weigh little."""
_IDLE_POLL_SECONDS, _MAX_IDLE_POLLS = 0.005, 50


def measure_speedup(
    baseline: Runnable, candidate: Runnable, batches: DiskList, seconds: float = 15
) -> Speedup:
    """Time both models for at most about `seconds`, and return how much faster `candidate` is."""
    before, after = time_in_turns([baseline, candidate], batches, seconds)
    shapes = sorted(_shape(batches[index]) for index in _spread(len(batches), _MAX_BATCHES))
    batch_size, sequence_length = shapes[len(shapes) // 2]
    return Speedup(
        times_faster=before / after,
        batch_size=candidate.input_spec.batch_size or batch_size,
        sequence_length=sequence_length or None,
        threads=candidate.threads,
    )


def time_in_turns(
    runnables: Sequence[Runnable], batches: DiskList, seconds: float = 15
) -> list[float]:
    """Return each model's mean time for a batch, in seconds, measured in at most about `seconds`.

    The result is the median over the rounds. The minimum would favour the quicker model, which is
    more likely to get through a turn undisturbed.
    """
    deadline = perf_counter() + seconds
    middle = _spread(len(batches), 1)[0]
    for _ in range(2):  # The first call traces a graph or packs weights. The second shows the cost.
        start = perf_counter()
        for runnable in runnables:
            _time_batch(runnable, batches[middle])
    one_batch_each = max(perf_counter() - start, 1e-9)
    affordable = int((deadline - perf_counter()) / (one_batch_each * _USUAL_ROUNDS))
    chosen = _spread(len(batches), min(max(affordable, 1), _MAX_BATCHES))

    rounds: list[NDArray[np.float64]] = []
    while len(rounds) < _MIN_ROUNDS or (perf_counter() < deadline and not _is_precise(rounds)):
        times = np.empty(len(runnables))
        for index in np.roll(range(len(runnables)), len(rounds)):
            times[index] = _time_turn(runnables[index], batches, chosen)
        rounds.append(times)
    typical = np.median(_relative_times(rounds), axis=0) * np.median(np.mean(rounds, axis=1))
    return [float(time) for time in typical]


def _time_turn(runnable: Runnable, batches: DiskList, chosen: Sequence[int]) -> float:
    """Run the chosen batches once or more, and return their mean time."""
    _wait_for_idle_threads()
    times: list[float] = []
    end = perf_counter() + _MIN_TURN_SECONDS
    while not times or perf_counter() < end:
        times += [_time_batch(runnable, batches[index]) for index in chosen]
    return sum(times) / len(times)


def _time_batch(runnable: Runnable, inputs: Inputs) -> float:
    if hasattr(runnable, "seconds"):
        return float(runnable.seconds(inputs))
    start = perf_counter()
    runnable.run(inputs)
    return perf_counter() - start


def _wait_for_idle_threads() -> None:
    """A runtime's thread pool spins for a while after a call, and would slow the next model."""
    for _ in range(_MAX_IDLE_POLLS):
        before = process_time()
        sleep(_IDLE_POLL_SECONDS)
        if process_time() - before < _IDLE_POLL_SECONDS / 10:
            return


def _relative_times(rounds: Sequence[NDArray[np.float64]]) -> NDArray[np.float64]:
    """Divide each time of `[rounds, models]` by its round's mean, which cancels the load."""
    return np.asarray(rounds / np.mean(rounds, axis=1, keepdims=True))


def _is_precise(rounds: Sequence[NDArray[np.float64]]) -> bool:
    """Return whether the rounds agree so well, or are so many, that more would change little."""
    logs = np.log(_relative_times(rounds))
    ratios = logs - logs[:, :1]
    deviation = np.median(np.abs(ratios - np.median(ratios, axis=0)), axis=0).max()
    # For normal noise, a median's standard error is 1.86 median deviations over the root of n.
    is_steady = 1.86 * deviation / np.sqrt(len(rounds)) < _TARGET_STANDARD_ERROR
    return len(rounds) >= (_USUAL_ROUNDS if is_steady else _MAX_ROUNDS)


def _spread(total: int, wanted: int) -> list[int]:
    """Divide `total` positions into at most `wanted` equal parts, and return the middle of each.

    Text is sorted by length and the last batch is seldom full, so the two ends are not typical.
    """
    parts = min(total, wanted)
    return [((2 * part + 1) * total - parts) // (2 * parts) for part in range(parts)]


def _shape(inputs: Inputs) -> tuple[int, int]:
    """Return a batch's number of samples, and its padded length in tokens or 0 if it is no text."""
    is_text = isinstance(inputs, dict) and TOKENS in inputs
    return Batch(inputs).size, inputs[TOKENS].shape[-1] if is_text else 0
