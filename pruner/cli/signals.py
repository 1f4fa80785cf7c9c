"""Lets a command that is told to stop remove its unfinished output, as it does after Ctrl+C."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def cleanup_on_signals() -> Iterator[None]:
    """Unwind the stack on SIGTERM or SIGHUP, and then end the process by that signal.

    SIGTERM raises KeyboardInterrupt. SIGHUP raises SystemExit, because a closed terminal is no
    request to cancel a job on a server. A signal that is ignored, as under nohup, stays ignored.
    """
    received = []

    def stop(number: int, _: object) -> None:
        received.append(number)
        if len(received) == 1:  # A second signal must not interrupt the cleanup.
            raise KeyboardInterrupt if number == signal.SIGTERM else SystemExit(128 + number)

    handled = [
        number
        for number in signal.Signals
        if number.name in ("SIGTERM", "SIGHUP")
        and signal.getsignal(number) == signal.SIG_DFL
        and threading.current_thread() is threading.main_thread()
    ]
    for number in handled:
        signal.signal(number, stop)
    try:
        yield
    finally:
        for number in handled:
            signal.signal(number, signal.SIG_DFL)
        if received:
            signal.raise_signal(received[0])
