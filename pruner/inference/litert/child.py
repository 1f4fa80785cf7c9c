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
from typing import IO, Any, Self, TypeVar, cast

Result = TypeVar("Result")


class ChildError(Exception):
    """The function raised an exception, or its process died."""


class Child:
    """A child process that serves many calls. It imports `module` while the parent works on.

    `multiprocessing` is not used, because it runs the user's script again unless that has a
    `__main__` guard.
    """

    def __init__(self, module: str) -> None:
        self._process = subprocess.Popen(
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

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @property
    def is_running(self) -> bool:
        return self._process.poll() is None

    def close(self) -> None:
        self._process.kill()
        with suppress(OSError):  # A request to a dead child may still wait to be flushed.
            self._process.__exit__(None, None, None)

    def call(self, function: Callable[..., Result], *arguments: Any) -> Result:
        requests, replies = cast(tuple[IO[bytes], ...], (self._process.stdin, self._process.stdout))
        try:
            pickle.dump((function, arguments), requests)
            requests.flush()
            result, failure = pickle.load(replies)
        except (OSError, EOFError, pickle.UnpicklingError):
            raise ChildError(f"its process crashed, with status {self._process.wait()}") from None
        except BaseException:  # After an interrupt, its reply would answer the next call.
            self.close()
            raise
        if failure is not None:
            raise ChildError(failure)
        return cast(Result, result)


class SharedChild:
    """Lends one `Child` to one user at a time, and ends it once it has been idle for a while.

    A child takes seconds to import TensorFlow, which a series of exports should pay only once.
    """

    def __init__(self, module: str, idle_seconds: float = 120) -> None:
        self._module, self._idle_seconds = module, idle_seconds
        self._lock = threading.RLock()
        self._child: Child | None = None
        self._timer: threading.Timer | None = None
        atexit.register(self.close)

    @contextmanager
    def borrowed(self) -> Iterator[Child]:
        with self._lock:
            if self._timer:
                self._timer.cancel()
            if self._child is None or not self._child.is_running:
                self.close()
                self._child = Child(self._module)
            try:
                yield self._child
            finally:
                self._timer = threading.Timer(self._idle_seconds, self.close)
                self._timer.daemon = True
                self._timer.start()

    def close(self) -> None:
        with self._lock:
            if self._child:
                self._child.close()
            self._child = None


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
