"""The life of a job, with a stand-in for the worker."""

import os
import signal

import pytest

from tests.api.jobs.helpers import (
    EMPTY_FOLDER,
    finished,
    folder_of,
    is_alive,
    names_in,
    post,
    started,
    submit,
    wait_until_dead,
)
from tests.api.servers import assert_refused, metric, wait_until

pytestmark = pytest.mark.usefixtures("stand_in")
TILE = {"input": [1], "reps": [2]}


@pytest.mark.slow
def test_a_job_goes_from_queued_to_succeeded_within_the_limits(serve, folder):
    with serve(max_jobs=1, max_queued_jobs=1, max_requests=1) as client:
        first = submit(client, plan="wait")
        pids = started(client, folder, first)["pids"]
        second = submit(client)
        jobs = client.get("/v1/jobs").json()
        assert [(job["state"], job["done"], job["total"]) for job in jobs] == [
            ("running", 1, 3),
            ("queued", 0, 0),
        ]
        assert metric(client, 'pruner_jobs{state="queued"}') == 1
        assert_refused(client.get(f"{first}/output"), 409, "still running")
        assert_refused(refused := post(client), 503, "--max-queued-jobs")
        assert refused.headers["Retry-After"] == "10"
        assert client.post("/v1/tile", json=TILE).status_code == 200

        (folder_of(folder, first) / "go").touch()
        for job in (first, second):
            assert finished(client, job)["report"] == {"tensors": []}
        assert 'filename="out.bin"' in client.get(f"{first}/output").headers["Content-Disposition"]
        assert client.get(f"{first}/output", headers={"Range": "bytes=2-5"}).text == "plan"
        assert names_in(folder_of(folder, second)) == ["job.json", "recipe.yaml", "result"]
        assert metric(client, 'pruner_jobs_finished_total{state="succeeded"}') == 2
        assert metric(client, 'pruner_requests_total{route="/v1/jobs/{id}",status="200"}')
        wait_until_dead(pids)


@pytest.mark.slow
def test_deleting_stops_a_job_with_its_children_and_removes_it(serve, folder):
    with serve(max_jobs=1) as client:
        done = submit(client)
        running, queued = submit(client, plan="wait"), submit(client, plan="wait")
        pids = started(client, folder, running)["pids"]
        for job in (queued, running, done):
            assert client.delete(job).status_code == 204
            assert_refused(client.get(job), 404, "no job")
            assert_refused(client.delete(job), 404, "no job")
        wait_until_dead(pids)
        assert names_in(folder) == EMPTY_FOLDER


@pytest.mark.slow
def test_a_killed_worker_is_replaced_but_not_for_ever(serve, folder):
    with serve() as client:
        unlucky = submit(client, plan="wait")
        worker, child = started(client, folder, unlucky)["pids"]
        deadly = finished(client, submit(client, plan="crash"))
        assert deadly["state"] == "failed"
        assert "died 5 times; the last time, it was killed" in deadly["error"]
        assert is_alive(worker)

        os.kill(worker, signal.SIGKILL)
        wait_until_dead([worker, child])
        (folder_of(folder, unlucky) / "go").touch()
        job = finished(client, unlucky)
        assert (job["state"], job["crashes"]) == ("succeeded", 1)
        assert metric(client, "pruner_worker_crashes_total") == 6


@pytest.mark.slow
def test_a_job_that_fails_or_hangs_is_not_run_again(serve, folder):
    with serve(max_job_minutes=0.02) as client:
        failing, hanging = submit(client, plan="fail"), submit(client, plan="wait")
        pids = started(client, folder, hanging)["pids"]
        assert finished(client, failing)["error"] == "it went wrong"
        assert_refused(client.get(f"{failing}/output"), 409, "it went wrong")
        assert "--max-job-minutes" in finished(client, hanging)["error"]
        wait_until_dead(pids)
        assert names_in(folder_of(folder, hanging)) == ["job.json", "recipe.yaml"]


@pytest.mark.slow
def test_only_finished_jobs_expire(serve, folder):
    with serve(keep_days=1e-6) as client:
        running, done = submit(client, plan="wait"), submit(client)
        wait_until(lambda: not folder_of(folder, done).exists())
        assert client.get(done).status_code == 404
        assert client.get(running).status_code == 200


@pytest.mark.slow
def test_a_repeated_request_with_an_id_makes_one_job(serve):
    with serve() as client:
        assert submit(client, id="a" * 32) == submit(client, id="a" * 32) == f"/v1/jobs/{'a' * 32}"
        assert len(client.get("/v1/jobs").json()) == 1
        assert_refused(post(client, id="../x"), 422, "id")


@pytest.mark.slow
def test_the_token_guards_each_route_and_stays_in_the_server(serve, folder, monkeypatch):
    monkeypatch.setenv("PRUNER_API_TOKEN", "the-secret")
    with serve(api_token="the-secret") as client:
        client.headers["Authorization"] = "Bearer the-secret"
        job = submit(client, plan="wait")
        assert "the-secret" not in str(started(client, folder, job)["variables"])

        del client.headers["Authorization"]
        for path in ("/v1/jobs", job, f"{job}/output", f"{job}/report.html"):
            assert client.get(path).status_code == 401
        assert post(client).status_code == client.delete(job).status_code == 401

        asked = client.get("/docs", headers={"Accept": "text/html"})
        assert asked.headers["WWW-Authenticate"].startswith("Basic")
        assert client.get(job, auth=("anyone", "the-secret")).status_code == 200
        assert client.get(job, auth=("the-secret", "wrong")).status_code == 401
        assert client.delete(job, auth=("anyone", "the-secret")).status_code == 401
