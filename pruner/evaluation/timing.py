"""Times models in turns, so that whatever else the machine does slows all of them alike."""

from collections.abc import Sequence
from time import perf_counter

import numpy as np

from pruner.data.batches import evenly_spaced
from pruner.data.disk_list import DiskList
from pruner.data.runnable import Inputs, Runnable

_MOST_BATCHES = 8
_ROUNDS = 5
_LEAST_SECONDS = 0.25
"""Quick models get more rounds, because one hiccup of the machine outlasts five of theirs."""


def time_in_turns(
    models: Sequence[Runnable], batches: DiskList, seconds: float = 15
) -> list[float]:
    """Each model's mean time for a batch, in seconds, measured within about `seconds`.

    Evenly spaced batches, as many as the time allows, are each run several times. Other work can
    only add to a time, so the least one counts. That also leaves out tracing for a new shape.
    """
    started = perf_counter()
    for model in models:
        model.run(batches[0])
    turn = sum(_seconds(model, batches[0]) for model in models)
    affordable = int((seconds - (perf_counter() - started)) / max(turn * _ROUNDS, 1e-9))
    count = min(max(affordable, 1), _MOST_BATCHES)
    # The last batch is seldom full, and so unlike the others.
    chosen = evenly_spaced(max(len(batches) - 1, 1), count)

    least = np.full((len(models), len(chosen)), np.inf)
    rounds = 0
    while _needs_a_round(rounds, perf_counter() - started, seconds):
        for column, index in enumerate(chosen):
            inputs = batches[index]
            # Whichever goes first finds the batch outside the processor's cache.
            for row in np.roll(range(len(models)), rounds):
                least[row, column] = min(least[row, column], _seconds(models[row], inputs))
        rounds += 1
    return [float(times.mean()) for times in least]


def _needs_a_round(done: int, elapsed: float, seconds: float) -> bool:
    return done < 2 or (elapsed < seconds and (done < _ROUNDS or elapsed < _LEAST_SECONDS))


def _seconds(model: Runnable, inputs: Inputs) -> float:
    start = perf_counter()
    model.run(inputs)
    return perf_counter() - start
