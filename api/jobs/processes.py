"""Starts the worker process of one attempt, on this machine or on a Ray node, and ends it."""

import logging
import os
import signal
import subprocess
import sys
import time
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager, suppress
from multiprocessing import Pipe
from typing import Any

from pruner.api.jobs.records import Attempt, JobStatus

Statuses = Generator[JobStatus | None]
"""A worker's reports, with a None whenever it is silent for a moment, so that the caller can stop.

The caller closes the generator to end the worker. ChildProcessError says that the worker died.
"""

WORKER = (sys.executable, "-P", "-m", "pruner.api.jobs.worker")
SEARCH_PATHS = ("PATH", "PYTHONPATH", "LD_LIBRARY_PATH")
_POLL_SECONDS = 0.1

logger = logging.getLogger(__name__)


def run_here(attempt: Attempt) -> Statuses:
    attempt.folder.mkdir()
    deadline = time.monotonic() + 60 * attempt.minutes
    reader, writer = Pipe(duplex=False)
    command = [*WORKER, attempt.model_dump_json(), str(writer.fileno())]
    with reader, writer, _process_group(command, writer.fileno()) as process:
        writer.close()
        yield JobStatus(state="running", stage="Starting")
        try:
            while time.monotonic() < deadline:
                is_ready = reader.poll(_POLL_SECONDS)
                yield JobStatus.model_validate_json(reader.recv_bytes()) if is_ready else None
        except (EOFError, OSError):  # The worker's end of the pipe has closed.
            with suppress(subprocess.TimeoutExpired):
                process.wait(5)
        else:
            limit = f"{attempt.minutes:g} minutes (--max-job-minutes)"
            yield JobStatus(state="failed", error=f"the job ran past the limit of {limit}")
            return
    if process.returncode >= 0:
        raise ChildProcessError(f"it exited with status {process.returncode}")
    if process.returncode == -signal.SIGKILL:
        raise ChildProcessError("it was killed, perhaps for lack of memory")
    raise ChildProcessError(f"it crashed ({signal.strsignal(-process.returncode)})")


def run_on_ray(attempt: Attempt, cpus: float) -> Statuses:
    """Call `run_here` in a Ray task. Ray ends the task if this server dies."""
    import ray

    gpus = min(1, ray.cluster_resources().get("GPU", 0))
    remote_task = ray.remote(num_cpus=cpus, num_gpus=gpus, max_retries=0)(_ray_task)
    task: Any = remote_task.remote(attempt)  # Ray's types do not know that it is a generator.
    status: JobStatus | None = None
    try:
        while True:
            is_ready, _ = ray.wait([task], timeout=_POLL_SECONDS)
            yield (status := ray.get(next(task)) if is_ready else None)
    except ray.exceptions.RayError as error:
        cause = getattr(error, "cause", error)
        if isinstance(cause, ChildProcessError):
            raise cause from None
        logger.error("the Ray task in %s failed: %s", attempt.folder, error)
        raise ChildProcessError(
            f"its Ray task failed ({type(cause).__name__}). Each node needs this version of "
            "pruner, enough memory, and the server's --jobs-dir at the same path"
        ) from None
    finally:
        if status is None or status.state == "running":  # Cancelling costs Ray a process.
            ray.cancel(task, force=True)


def _ray_task(attempt: Attempt) -> Iterator[JobStatus]:
    with closing(run_here(attempt)) as statuses:
        for status in filter(None, statuses):
            yield status
            if status.state != "running":
                return


@contextmanager
def _process_group(command: list[str], shared_fd: int) -> Iterator[subprocess.Popen[bytes]]:
    """Run a command, and kill it and its children when the block ends or this process dies.

    The command's standard input is a pipe that nothing writes to. Linux is asked to send SIGKILL
    to the process group when that pipe closes, which also ends a worker that hangs in native code.
    """
    import fcntl  # Windows lacks it, and the rest of the server runs there.

    reader, writer = Pipe(duplex=False)
    with reader, writer:
        process = subprocess.Popen(
            command,
            stdin=reader.fileno(),
            pass_fds=[shared_fd],
            env=_worker_environment(),
            start_new_session=True,
        )
        try:
            fcntl.fcntl(reader, fcntl.F_SETOWN, -process.pid)
            fcntl.fcntl(reader, fcntl.F_SETSIG, signal.SIGKILL)
            fcntl.fcntl(reader, fcntl.F_SETFL, os.O_ASYNC)
            yield process
        finally:
            writer.close()
            process.kill()
            process.wait()


def _worker_environment() -> dict[str, str]:
    """Return this process's variables, without the tokens and settings of the server and of Ray."""
    variables = {k: v for k, v in os.environ.items() if not k.startswith(("PRUNER_", "RAY_"))}
    # The worker runs among the uploads, where an empty or relative entry would find their code.
    for name in variables.keys() & SEARCH_PATHS:
        if variables[name]:
            entries = map(os.path.abspath, variables[name].split(os.pathsep))
            variables[name] = os.pathsep.join(entries)
    return variables
