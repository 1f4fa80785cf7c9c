"""Overlaps computing with writing, so that a large file keeps both the cores and the disk busy."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from threading import Event

_FLUSH_SECONDS = 0.1
_WORKERS = 2  # TensorFlow has threads of its own; a second caller only fills its gaps.

SizedWork = tuple[int, Callable[[], object]]
"""The bytes that a piece of work holds while it runs, and the work."""


def run_overlapped(jobs: Iterable[SizedWork], budget: int) -> None:
    """Run jobs side by side while they hold at most `budget` bytes together."""
    pending: deque[tuple[int, Future[object]]] = deque()
    held = 0
    pool = ThreadPoolExecutor(_WORKERS)
    try:
        for size, work in jobs:
            while pending and held + size > budget:
                freed, oldest = pending.popleft()
                oldest.result()
                held -= freed
            if size > budget // 2:
                work()  # Here, because malloc keeps freed memory for each thread that used it.
            else:
                pending.append((size, pool.submit(work)))
                held += size
        for _, future in pending:
            future.result()
    finally:
        pool.shutdown(cancel_futures=True)


@contextmanager
def flushing(path: Path) -> Iterator[None]:
    """Create a file and sync it in the background, so that the final sync has little to do."""
    finished = Event()

    def flush(descriptor: int) -> None:
        while not finished.wait(_FLUSH_SECONDS):
            os.fsync(descriptor)

    with path.open("wb") as file, ThreadPoolExecutor(1) as pool:
        flusher = pool.submit(flush, file.fileno())
        try:
            yield
        finally:
            finished.set()
        flusher.result()  # The system reports a failed write only once.
