"""The folder of jobs: restarts, its lock and its stored format."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load

from pruner import PrunerError, Report
from pruner.api.jobs import queue
from pruner.api.jobs.store import JobStore
from tests.api.jobs.helpers import (
    EMPTY_FOLDER,
    STAND_IN,
    finished,
    folder_of,
    names_in,
    started,
    submit,
    wait_until_dead,
)
from tests.api.servers import wait_until

pytestmark = pytest.mark.slow

# A server's queue without its routes, which would import TensorFlow.
QUEUE_ALONE = """
import sys, time
from prometheus_client import CollectorRegistry
from pruner.api.jobs import processes, queue
from pruner.api.settings import Settings

folder, *processes.WORKER = sys.argv[1:]
queue.JobQueue(folder, Settings(max_jobs=1), CollectorRegistry())
time.sleep(600)
"""


def test_after_kill_9_no_worker_is_left_and_no_job_is_lost(serve, folder, stand_in):
    with serve(max_jobs=1) as client:
        done, running, queued = submit(client), submit(client, plan="wait"), submit(client)
        pids = started(client, folder, running)["pids"]
        before = finished(client, done), client.get(f"{done}/output").content
    wait_until_dead(pids)

    with subprocess.Popen([sys.executable, "-c", QUEUE_ALONE, folder, *STAND_IN]) as server:
        try:
            wait_until(lambda: any(p.stat().st_size for p in folder.glob("*/*/started.json")))
            with pytest.raises(PrunerError, match="another server keeps its jobs"):
                JobStore(folder)
        finally:
            server.kill()
    wait_until_dead(json.loads(next(folder.glob("*/*/started.json")).read_text())["pids"])
    (folder / ".pruner-temporary-upload").mkdir()

    with serve(max_jobs=1) as client:
        assert (client.get(done).json(), client.get(f"{done}/output").content) == before
        started(client, folder, running)
        assert client.get(queued).json()["state"] == "queued"
        (folder_of(folder, running) / "go").touch()
        assert finished(client, running)["interruptions"] == 1
        assert finished(client, queued)["state"] == "succeeded"
        assert not list(folder.glob("*/attempt-*"))
        for job in (done, running, queued):
            client.delete(job)
    assert names_in(folder) == EMPTY_FOLDER


def test_a_job_that_keeps_killing_the_server_fails(serve, folder, stand_in, monkeypatch):
    monkeypatch.setattr(queue, "MAX_INTERRUPTIONS", 1)
    with serve() as client:
        job = submit(client, plan="wait")
    (folder_of(folder, job) / "attempt-of-a-killed-server").mkdir()
    with serve() as client:
        assert "the server died 1 times" in finished(client, job)["error"]


def test_a_damaged_record_does_not_keep_the_others_from_loading(serve, folder, stand_in):
    with serve() as client:
        damaged, intact = submit(client), submit(client)
    (folder_of(folder, damaged) / "job.json").write_text("{")
    with serve() as client:
        assert finished(client, intact)["state"] == "succeeded"
    assert folder_of(folder, damaged).exists()


def test_a_newer_version_is_refused(folder):
    folder.mkdir()
    (folder / "pruner-jobs.json").write_text('{"version": 2}')
    with pytest.raises(PrunerError, match="version 2 of the format"):
        JobStore(folder)


def test_a_folder_of_version_1_opens_and_its_queued_job_runs(serve, folder):
    """The fixture is never regenerated. Its model has the weights 1 to 8, and half are pruned."""
    shutil.copytree(Path(__file__).with_name("version-1"), folder)
    succeeded, failed, queued = (f"/v1/jobs/{digit * 32}" for digit in "123")
    with serve(keep_days=1e6) as client:
        assert "model.h5" in client.get(failed).json()["error"]
        for job in (succeeded, queued):
            assert Report.model_validate(finished(client, job)["report"]).removed == 4
            weights = load(client.get(f"{job}/output").content)["fc.weight"]
            np.testing.assert_array_equal(weights, [[0, 0, 0, 0], [5, 6, 7, 8]])
            assert "fc.weight" in client.get(f"{job}/report.html").text
