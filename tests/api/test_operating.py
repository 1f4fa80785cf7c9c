"""Settings, the token, load, metrics and shutdown."""

import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from benchmarks.api_client import NPY, SERVE, client_for, from_npy, serving, to_npy
from pruner import cli
from pruner.api import app, operations
from tests.api.servers import (
    assert_refused,
    metric,
    post_npy,
    serving_in_thread,
    unfinished_post,
    wait_until,
)

GROWTH = "TF_FORCE_GPU_ALLOW_GROWTH"
TILE = {"input": [1], "reps": [2]}
BODY = to_npy(np.ones(4, np.float32))


def in_progress(client):
    return metric(client, "pruner_requests_in_progress")


@pytest.fixture
def started(monkeypatch):
    """Collects the settings with which `pruner serve` would listen, without listening."""
    settings = []
    monkeypatch.setattr(app, "create_app", lambda given: None)
    monkeypatch.setattr(app, "run", lambda _, given: settings.append(given))
    monkeypatch.delenv("PRUNER_API_TOKEN", raising=False)
    return settings


def serve(*arguments):
    with pytest.raises(SystemExit) as stopped:
        cli.main(["serve", *arguments])
    return stopped.value.code


def test_flags_win_over_variables_and_loopback_is_the_default(started, monkeypatch):
    monkeypatch.setenv("PRUNER_PORT", "1234")
    monkeypatch.setenv("PRUNER_MAX_BODY", "2GB")
    assert serve("--port", "4321") == 0
    assert (started[0].host, started[0].port, started[0].max_body) == ("127.0.0.1", 4321, 2e9)


@pytest.mark.parametrize("link", ["tcp://10.0.0.11:80", "tcp://[fd00::1]:80", "udp://10.0.0.1:53"])
def test_the_address_of_a_kubernetes_service_is_not_taken_for_a_port(started, monkeypatch, link):
    assert serve("--port", link) != 0
    monkeypatch.setenv("PRUNER_PORT", link)
    assert serve() == serve("--port", "4321") == 0
    monkeypatch.setenv("PRUNER_PORT", "1234")
    assert serve() == 0
    assert [settings.port for settings in started] == [8000, 4321, 1234]


@pytest.mark.parametrize(("given", "growth"), [({}, "true"), ({GROWTH: "false"}, "false")])
def test_gpu_memory_is_taken_as_needed_unless_the_user_says(started, monkeypatch, given, growth):
    monkeypatch.setattr(os, "environ", dict(given))
    assert serve() == 0
    assert os.environ[GROWTH] == growth


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "", "pruner.example"])
def test_listening_elsewhere_takes_a_token_or_a_flag(started, monkeypatch, capsys, host):
    assert serve("--host", host) == 1
    assert "--allow-unauthenticated" in capsys.readouterr().err
    monkeypatch.setenv("PRUNER_API_TOKEN", "")
    assert serve("--host", host) == 1
    assert not started

    monkeypatch.setenv("PRUNER_API_TOKEN", "secret\n")
    assert serve("--host", host) == 0
    monkeypatch.delenv("PRUNER_API_TOKEN")
    assert serve("--host", host, "--allow-unauthenticated") == 0


def test_a_bad_setting_and_a_missing_extra_are_named(started, monkeypatch, capsys):
    assert serve("--max-body", "plenty") == 1
    assert "max_body" in capsys.readouterr().err
    monkeypatch.setitem(sys.modules, "fastapi", None)
    assert serve() == 1
    assert "pip install '.[serve]'" in capsys.readouterr().err


def test_help_imports_neither_tensorflow_nor_fastapi():
    command = [sys.executable, "-X", "importtime", "-m", "pruner", "serve", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.split()[-1] for line in result.stderr.splitlines()}
    assert "typer" in imported
    assert not imported & {"tensorflow", "fastapi"}


@pytest.mark.slow
def test_every_route_but_health_needs_the_token():
    with serving_in_thread(api_token="secret") as client:
        document = client.get("/openapi.json", headers={"Authorization": "bearer secret"}).json()
        assert document["security"] == [{"token": []}]
        for path in {*document["paths"], "/openapi.json", "/docs", "/unknown"} - {"/healthz"}:
            for given in (b"", b"Bearer", b"Bearer secre", b"Basic secret", b"Bearer \xff"):
                method = "POST" if path.startswith("/v1") else "GET"
                response = client.request(method, path, headers={"Authorization": given})
                assert_refused(response, 401, "Bearer TOKEN")
        assert client.get("/healthz").status_code == 200


@pytest.mark.slow
def test_a_busy_server_says_503_and_stays_healthy(monkeypatch):
    running, go_on, tile = [], threading.Event(), operations.TileTensor.run

    def held(self, x):
        running.append(x)
        go_on.wait()
        return tile(self, x)

    monkeypatch.setattr(operations.TileTensor, "run", held)
    with serving_in_thread(workers=1, max_requests=2) as client, ThreadPoolExecutor() as pool:
        try:
            admitted = [pool.submit(client.post, "/v1/tile", json=TILE) for _ in range(2)]
            wait_until(lambda: running and in_progress(client) == 2)
            refused = client.post("/v1/tile", json=TILE)
            assert_refused(refused, 503, "busy")
            assert refused.headers["Retry-After"] == "1"
            assert client.get("/healthz").status_code == 200
            assert len(running) == 1
        finally:
            go_on.set()
        assert [request.result().json()["output"] for request in admitted] == [[1, 1]] * 2
        assert client.post("/v1/tile", json=TILE).status_code == 200


@pytest.mark.slow
def test_a_stalled_client_loses_its_place_but_slow_work_does_not(monkeypatch):
    with serving_in_thread(transfer_timeout=0.5) as client:
        port = client.base_url.port
        with unfinished_post(port, "/v1/tile?reps=1", BODY[:-1], len(BODY)) as connection:
            assert connection.getresponse().status == 408

        with unfinished_post(port, "/v1/tile?reps=4000000", BODY, len(BODY)) as connection:
            assert connection.getresponse().status == 200  # Its 64 MB are never read.
            wait_until(lambda: in_progress(client) == 0)

        tile, pause = operations.TileTensor.run, threading.Event().wait
        monkeypatch.setattr(operations.TileTensor, "run", lambda *given: pause(0.8) or tile(*given))
        assert client.post("/v1/tile", json=TILE).status_code == 200


@pytest.mark.slow
def test_a_client_that_leaves_frees_its_place(server, client):
    with unfinished_post(server.port, "/v1/tile?reps=1", BODY[:-1], len(BODY)):
        wait_until(lambda: in_progress(client) == 1)
    wait_until(lambda: in_progress(client) == 0)
    assert metric(client, 'pruner_requests_total{route="/v1/tile",status="499"}') >= 1


def test_requests_are_counted_and_logged(server, client):
    counter = 'pruner_requests_total{route="/v1/tile",status="200"}'
    before = metric(client, counter)
    client.post("/v1/tile?reps=77", json={"input": [1]})
    client.get("/no/such/path")
    assert metric(client, counter) == before + 1
    assert "/no/such/path" not in client.get("/metrics").text
    assert '"POST /v1/tile?reps=77 HTTP/1.1" 200' in server.log.read_text()


@pytest.mark.slow
def test_a_process_obeys_its_variables_and_finishes_its_requests_on_sigterm():
    token = {"Authorization": "Bearer secret"}
    variables = {"PRUNER_API_TOKEN": "secret", "PRUNER_MAX_COMPILATIONS": "1"}
    with serving(*SERVE, **variables) as server, client_for(server.port) as client:
        assert client.get("/metrics").status_code == 401
        client.headers.update(token)
        for rows in (512, 514):
            weights = np.arange(rows * 512, dtype=np.float32).reshape(rows, 512)
            mask = from_npy(post_npy(client, "masks", weights, sparsity=0.5).content)
            assert np.array_equal(mask, weights >= weights.size // 2)
        assert metric(client, "pruner_xla_compilations") == 1

        unfinished = BODY[:-1], len(BODY), NPY | token
        with unfinished_post(server.port, "/v1/tile?reps=1", *unfinished) as connection:
            wait_until(lambda: in_progress(client) == 1)
            server.process.send_signal(signal.SIGTERM)
            wait_until(lambda: "Waiting for connections" in server.log.read_text())
            connection.send(BODY[-1:])
            assert connection.getresponse().read() == BODY
        assert server.process.wait(600) == -signal.SIGTERM
