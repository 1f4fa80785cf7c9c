"""Jobs on a real cluster on loopback, which has two CPUs and claims to have one GPU."""

import os
import signal

import numpy as np
import pytest
from safetensors.numpy import save

from benchmarks.ray_cluster import local_cluster
from pruner.api.jobs import processes
from tests.api.jobs.helpers import STAND_IN, finished, folder_of, started, submit, wait_until_dead
from tests.api.servers import serving_in_thread

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("jobs")


@pytest.fixture(scope="module")
def client(folder):
    with (
        local_cluster(workers=2, gpus=1) as address,
        serving_in_thread(jobs_dir=folder, ray=address) as client,
    ):
        yield client


@pytest.fixture
def stand_in(monkeypatch):
    command = STAND_IN

    def task(attempt):
        from pruner.api.jobs import processes

        real, processes.WORKER = processes.WORKER, command
        try:
            yield from processes._ray_task(attempt)
        finally:
            processes.WORKER = real

    monkeypatch.setattr(processes, "_ray_task", task)


def test_a_real_worker_runs(client):
    files = {"m.safetensors": save({"fc.weight": np.ones((4, 4), np.float32)})}
    job = submit(client, "{input: m.safetensors, sparsity: 0.5}", files, dry_run=True)
    assert finished(client, job)["report"]["removed"] == 8


def test_a_job_waits_for_the_gpu_and_survives_a_killed_worker(client, folder, stand_in):
    first = submit(client, plan="wait")
    worker = started(client, folder, first)
    assert worker["variables"]["CUDA_VISIBLE_DEVICES"] == "0"
    assert "RAY_AUTH_TOKEN" not in worker["variables"]
    second = submit(client, plan="wait")
    assert client.get(second).json()["state"] == "queued"

    assert client.delete(first).status_code == 204
    wait_until_dead(worker["pids"])
    pids = started(client, folder, second)["pids"]
    os.kill(pids[0], signal.SIGKILL)
    wait_until_dead(pids)
    (folder_of(folder, second) / "go").touch()
    job = finished(client, second)
    assert (job["state"], job["crashes"]) == ("succeeded", 1)
