"""The progress of long runs, as events that a terminal, a server or a caller's function gets."""

import inspect
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext

import rich.progress
from rich.console import Console

ProgressCallback = Callable[..., object]
"""`callback(done, total)` or `callback(done, total, stage)`. Any thread may call it."""


class Progress:
    """Sends a run's progress to a callback. Each stage counts its own work from zero.

    A callback with a parameter named `stage` also gets the stage's name, and is called with a
    `total` of 0 when a stage begins, since the amount of work is not known by then.
    """

    def __init__(self, callback: ProgressCallback | None = None) -> None:
        self._callback, self._stage = callback, ""
        self._takes_stage = bool(callback and "stage" in _parameter_names(callback))

    def begin(self, stage: str) -> None:
        self._stage = stage
        if self._takes_stage:
            self.update(0, 0)

    def update(self, done: int, total: int) -> None:
        if self._callback:
            self._callback(done, total, **({"stage": self._stage} if self._takes_stage else {}))


def _parameter_names(callback: ProgressCallback) -> list[str]:
    try:
        return list(inspect.signature(callback).parameters)
    except ValueError:  # Some built-in functions have no signature.
        return []


class WeightCounter:
    """Reports how many weights are done, as any thread names the tensors that it has finished."""

    def __init__(self, sizes: Mapping[str, int], progress: Progress) -> None:
        self._waiting, self._progress = dict(sizes), progress
        self._done, self._total = 0, sum(sizes.values())
        self._lock = threading.Lock()
        progress.update(0, self._total)

    def add(self, *names: str) -> None:
        with self._lock:
            if added := sum(self._waiting.pop(name, 0) for name in names):
                self._done += added
                self._progress.update(self._done, self._total)


@contextmanager
def progress_bar(first_stage: str) -> Iterator[Callable[[int, int, str], None]]:
    """Yield a callback that draws a bar with the time left, if standard error is a terminal."""
    console = Console(stderr=True)
    display = rich.progress.Progress(console=console, transient=True)
    task = display.add_task(first_stage, total=None)

    def draw(done: int, total: int, stage: str) -> None:
        if stage != display.tasks[0].description:
            display.reset(task, description=stage)
        display.update(task, completed=done, total=total or None)

    # Not `disable=True`, with which rich 13 still prints an empty line.
    with display if console.is_terminal else nullcontext():
        yield draw


@contextmanager
def progress_or_bar(callback: ProgressCallback | None) -> Iterator[Progress]:
    """Report to `callback`, or draw a bar if the caller has given none."""
    with nullcontext(callback) if callback else progress_bar("Starting") as receiver:
        yield Progress(receiver)
