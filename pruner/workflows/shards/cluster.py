"""Runs tasks on a Ray cluster. Nothing else imports Ray."""

import logging
import socket
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from urllib.parse import urlsplit

from pruner.errors import PrunerError, require_extra

Workers = Callable[[Iterable[Callable[[], Any]]], Generator[Any]]
"""Runs tasks, and yields their results as they finish."""

_RETRIES = 3
_CONNECT_SECONDS = 10
# Ray shows every GPU to a task that asks for none, and TensorFlow would fill them all.
_WITHOUT_GPUS = {"env_vars": {"CUDA_VISIBLE_DEVICES": "-1"}}


@contextmanager
def ray_workers(address: str) -> Iterator[Workers]:
    """Join a running cluster, unless this program already has."""
    require_extra("ray", ["ray"], "--ray")
    import ray

    with ExitStack() as stack:
        if not ray.is_initialized():
            try:
                _check_reachable(address)
                ray.init(address, log_to_driver=False, logging_level=logging.ERROR)
            except (OSError, RuntimeError, ray.exceptions.RayError) as error:
                raise PrunerError(f"no Ray cluster can be joined at {address}: {error}") from error
            stack.callback(ray.shutdown)
        yield _run_on_ray


def _check_reachable(address: str) -> None:
    """Refuse a wrong address. Ray would retry it for minutes, or start a new cluster."""
    if address == "auto":
        return
    try:
        parts = urlsplit(f"//{address}")
        host, port = parts.hostname, parts.port
    except ValueError:
        host = port = None
    if not (host and port):
        raise PrunerError(f"a Ray address is `auto` or the head's HOST:PORT, got {address!r}")
    socket.create_connection((host, port), _CONNECT_SECONDS).close()


def _run_on_ray(tasks: Iterable[Callable[[], Any]]) -> Generator[Any]:
    import ray

    remote = ray.remote(max_retries=_RETRIES, runtime_env=_WITHOUT_GPUS)(_run_task)
    pending = [remote.remote(task) for task in tasks]
    try:
        while pending:
            (finished,), pending = ray.wait(pending)
            yield ray.get(finished)
    except ray.exceptions.RayError as error:
        cause = getattr(error, "cause", error)
        if isinstance(cause, PrunerError):
            raise cause from None
        # Not a PrunerError, which would discard the finished shards: this run can resume.
        raise ChildProcessError(
            f"a Ray task failed ({type(cause).__name__}: {cause}). Each node needs this version "
            "of pruner, enough memory, and the input and the output's folder at the same paths"
        ) from error
    finally:
        for task in pending:
            ray.cancel(task, force=True)


def _run_task(task: Callable[[], Any]) -> Any:
    return task()
