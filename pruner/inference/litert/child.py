"""Calls functions in a child process, so that a crash in native code is only an exception."""

import atexit
import importlib
import os
import pickle
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import IO, Any, TypeVar, cast

Result = TypeVar("Result")

_IDLE_SECONDS = 120


class ChildError(Exception):
    """The function raised an exception, or its process died."""


class Child:
    """A child process that serves one call at a time, and ends once it has been idle for a while.

    It takes seconds to import TensorFlow, which a series of exports should pay only once.
    `multiprocessing` is not used, because it runs the user's script again unless that has a
    `__main__` guard.
    """

    def __init__(self, module: str) -> None:
        self._module, self._lock = module, threading.RLock()
        self._process: subprocess.Popen[bytes] | None = None
        self._timer: threading.Timer | None = None
        atexit.register(self.close)

    @contextmanager
    def running(self) -> Iterator[subprocess.Popen[bytes]]:
        """Hold the process for this thread. A new one imports `module` while the block works on."""
        with self._lock:
            if self._timer:
                self._timer.cancel()
            if self._process is None or self._process.poll() is not None:
                self.close()
                self._process = _start(self._module)
            try:
                yield self._process
            finally:
                if self._timer:  # A call within the block has started one.
                    self._timer.cancel()
                self._timer = threading.Timer(_IDLE_SECONDS, self.close)
                self._timer.daemon = True
                self._timer.start()

    def call(self, function: Callable[..., Result], *arguments: Any) -> Result:
        with self.running() as process:
            requests, replies = cast(tuple[IO[bytes], ...], (process.stdin, process.stdout))
            try:
                pickle.dump((function, arguments), requests)
                requests.flush()
                result, failure = pickle.load(replies)
            except (OSError, EOFError, pickle.UnpicklingError):
                raise ChildError(f"its process crashed, with status {process.wait()}") from None
            except BaseException:  # After an interrupt, its reply would answer the next call.
                self.close()
                raise
        if failure is not None:
            raise ChildError(failure)
        return cast(Result, result)

    def close(self) -> None:
        with self._lock:
            if self._process:
                self._process.kill()
                with suppress(OSError):  # A request to a dead child may still wait to be flushed.
                    self._process.__exit__(None, None, None)
            self._process = None


def _start(module: str) -> subprocess.Popen[bytes]:
    return subprocess.Popen(
        [sys.executable, "-P", "-m", __name__, module],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        env={
            **os.environ,
            "PYTHONPATH": os.pathsep.join(map(str, sys.path)),
            "CUDA_VISIBLE_DEVICES": "-1",  # The parent may hold all of a GPU's memory.
        },
    )


def _serve(module: str) -> None:
    replies = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # Keeps what libraries print out of replies.
    importlib.import_module(module)
    while True:
        function, arguments = pickle.load(sys.stdin.buffer)
        reply: tuple[Any, str | None]
        try:
            reply = function(*arguments), None
        except Exception as error:
            reply = None, str(error)
        pickle.dump(reply, replies)
        replies.flush()


if __name__ == "__main__":
    _serve(sys.argv[1])
