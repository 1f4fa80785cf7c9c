"""The progress of long runs, from Python and from the command line."""

import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext

import rich.progress
from rich.console import Console

Progress = Callable[[int, int], None]
"""Takes the amount of work that is done, and the total."""


class WeightCounter:
    """Tells `progress` how many weights are done, as any thread names the tensors that are."""

    def __init__(self, sizes: Mapping[str, int], progress: Progress | None) -> None:
        self._waiting, self._progress = dict(sizes), progress or (lambda *_: None)
        self._done, self._total = 0, sum(sizes.values())
        self._lock = threading.Lock()
        self._progress(0, self._total)

    def add(self, *names: str) -> None:
        with self._lock:
            if added := sum(self._waiting.pop(name, 0) for name in names):
                self._done += added
                self._progress(self._done, self._total)


class _Bar:
    def __init__(self, display: rich.progress.Progress, stage: str) -> None:
        self._display, self._task = display, display.add_task(stage, total=None)

    def __call__(self, done: int, total: int) -> None:
        self._display.update(self._task, completed=done, total=total)

    def begin(self, stage: str) -> None:
        self._display.reset(self._task, description=stage)


@contextmanager
def progress_bar(stage: str) -> Iterator[Progress]:
    """A bar with the time left. It shows only on a terminal, and leaves nothing."""
    console = Console(stderr=True)
    display = rich.progress.Progress(console=console, transient=True)
    # Not `disable=True`, with which rich 13 still prints an empty line.
    with display if console.is_terminal else nullcontext():
        yield _Bar(display, stage)


def begin_stage(progress: Progress | None, stage: str) -> None:
    """Start a bar again under a new name. A caller's own function just sees the count restart."""
    if isinstance(progress, _Bar):
        progress.begin(stage)
