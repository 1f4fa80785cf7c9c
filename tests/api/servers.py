"""Servers on loopback, and ways to call them."""

import threading
import time
from contextlib import closing, contextmanager
from unittest import mock

import uvicorn

from benchmarks.api_client import NPY, client_for, connect, to_npy
from pruner.api.app import create_app, uvicorn_config
from pruner.api.settings import Settings


@contextmanager
def serving_in_thread(**options):
    """Run uvicorn in this process, so that a test's own settings cost no TensorFlow import."""
    settings = Settings(**{"port": 0, **options})
    app = create_app(settings)
    # Configuring logging closes absl's handler, and with it the stream that pytest captures.
    with mock.patch.object(uvicorn.Config, "configure_logging"):
        server = uvicorn.Server(uvicorn_config(app, settings))
    thread = threading.Thread(target=server.run, daemon=True)
    thread.start()
    try:
        wait_until(lambda: server.started)
        with client_for(server.servers[0].sockets[0].getsockname()[1]) as client:
            yield client
    finally:
        server.should_exit = True
        thread.join()
        app.state.resources.close()


def wait_until(condition):
    deadline, pause = time.monotonic() + 200, 0.01
    while time.monotonic() < deadline:
        if condition():
            return
        time.sleep(pause := min(1.1 * pause, 0.2))  # Polling should not slow what it waits for.
    raise TimeoutError


def post_npy(client, route, array, **options):
    content = array if isinstance(array, bytes) else to_npy(array)
    return client.post(f"/v1/{route}", content=content, params=options, headers=NPY)


@contextmanager
def unfinished_post(port, path, start, length, headers=NPY):
    """Announce a body of `length` bytes, and send only its `start`."""
    with closing(connect(port)) as connection:
        connection.request("POST", path, start, {**headers, "Content-Length": length})
        yield connection


def metric(client, name):
    lines = client.get("/metrics").text.splitlines()
    return sum(float(line.split()[-1]) for line in lines if line.startswith(f"{name} "))


def assert_refused(response, status, cause):
    assert response.status_code == status, response.text
    assert cause in response.json()["detail"]
    assert len(response.content) < 600
