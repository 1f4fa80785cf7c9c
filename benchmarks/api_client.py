"""Starts a server on loopback and talks to it, for the server's benchmarks and tests."""

import io
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from http.client import HTTPConnection, HTTPResponse
from pathlib import Path
from typing import NamedTuple

import httpx
import numpy as np

HOST = "127.0.0.1"
JSON = {"Content-Type": "application/json"}
NPY = {"Content-Type": "application/x-npy", "Accept": "application/x-npy"}
SERVE = ("pruner", "serve", "--port", "0")

_PATIENCE = 600


class Server(NamedTuple):
    process: subprocess.Popen
    port: int
    log: Path


@contextmanager
def serving(*module_and_arguments: str, **variables: str) -> Iterator[Server]:
    """Run `python -m ...` with only these PRUNER_* variables, and wait for uvicorn's port."""
    inherited = {key: value for key, value in os.environ.items() if not key.startswith("PRUNER_")}
    with tempfile.NamedTemporaryFile() as output:
        log, command = Path(output.name), [sys.executable, "-m", *module_and_arguments]
        process = subprocess.Popen(command, stdout=output, stderr=output, env=inherited | variables)
        try:
            for _ in range(10 * _PATIENCE):
                started = re.search(rf"running on http://{HOST}:(\d+)", log.read_text())
                if started or process.poll() is not None:
                    break
                time.sleep(0.1)
            if not started:
                raise RuntimeError(f"the server did not start:\n{log.read_text()}")
            yield Server(process, int(started[1]), log)
        finally:
            process.kill()
            process.wait()


def client_for(port: int) -> httpx.Client:
    # Idle connections go well before the server would close them under a request.
    limits = httpx.Limits(keepalive_expiry=1)
    return httpx.Client(
        base_url=f"http://{HOST}:{port}", timeout=600, limits=limits, trust_env=False
    )


def connect(port: int) -> HTTPConnection:
    return HTTPConnection(HOST, port, timeout=_PATIENCE)


def post(
    connection: HTTPConnection, path: str, body: bytes, headers: dict[str, str]
) -> tuple[HTTPResponse, bytes]:
    connection.request("POST", path, body, headers)
    response = connection.getresponse()
    return response, response.read()


def to_npy(array: np.ndarray) -> bytes:
    file = io.BytesIO()
    np.save(file, array)
    return file.getvalue()


def from_npy(content: bytes) -> np.ndarray:
    return np.load(io.BytesIO(content))
