"""A real Ray cluster on loopback that contacts nothing else, for the benchmark and the tests."""

import os
import secrets
import socket
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

_START_SECONDS = 180
ENVIRONMENT = {
    "RAY_AUTH_MODE": "token",
    "RAY_AUTH_TOKEN": secrets.token_hex(),
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # On any system, this keeps Ray on loopback.
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "",  # Or Ray would report that reporting is off.
}


@contextmanager
def local_cluster(workers: int, cores: list[int] | None = None, gpus: int = 0) -> Iterator[str]:
    """Yield the address. Clients need `ENVIRONMENT` too. `cores` confines the cluster to those."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with tempfile.TemporaryDirectory() as home:
        # Without this file, Ray asks the metadata addresses of clouds where it runs.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        log = Path(home, "log")
        command = [sys.executable, "-m", "ray.scripts.scripts", "start", "--head", "--block"]
        command += [f"--port={port}", f"--num-cpus={workers}", f"--temp-dir={home}"]
        command += ["--include-dashboard=false", "--object-store-memory=100000000"]
        command += [f"--num-gpus={gpus}"] if gpus else []  # Ray needs no real ones to count them.
        environment = {**os.environ, **ENVIRONMENT, "HOME": home, "PYTHONUNBUFFERED": "1"}
        with log.open("w") as file:
            head = psutil.Popen(command, env=environment, stdout=file, stderr=file)
        try:
            if cores:
                head.cpu_affinity(cores)
            deadline = time.monotonic() + _START_SECONDS
            while "Ray runtime started" not in log.read_text():
                if head.poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError(f"Ray did not start:\n{log.read_text()}")
                time.sleep(0.1)
            yield f"127.0.0.1:{port}"
        finally:
            with suppress(psutil.NoSuchProcess):
                family = [head, *head.children(recursive=True)]
                head.terminate()
                for survivor in psutil.wait_procs(family, timeout=5)[1]:
                    survivor.kill()
