"""Ways to submit jobs and to watch them."""

import io
import json
import sys
import zipfile
from pathlib import Path

import psutil

from tests.api.servers import wait_until

STAND_IN = (sys.executable, "-S", str(Path(__file__).with_name("stand_in_worker.py")))
RECIPE = "{input: plan, output: out.bin, sparsity: 0.5}"
EMPTY_FOLDER = ["pruner-jobs.json", "pruner-jobs.lock"]


def post(client, recipe=RECIPE, files=None, plan="succeed", **query):
    """Post `files`, by name, and the `plan` for the stand-in worker."""
    uploads = {"plan": plan.encode(), **(files or {})}
    parts = [("recipe", (None, recipe)), *(("file", item) for item in uploads.items())]
    return client.post("/v1/jobs", files=parts, params=query)


def submit(client, *arguments, **options):
    """Post a job, and return its path."""
    response = post(client, *arguments, **options)
    assert response.status_code == 202, response.text
    return response.headers["Location"]


def finished(client, job):
    wait_until(lambda: client.get(job).json()["finished"])
    return client.get(job).json()


def started(client, folder, job):
    """Wait until the job's stand-in worker runs, and return what it says about itself."""
    wait_until(lambda: client.get(job).json()["stage"] == "Working")
    return json.loads(next(folder_of(folder, job).glob("*/started.json")).read_text())


def folder_of(folder, job):
    return folder / job.rpartition("/")[2]


def names_in(folder):
    return sorted(path.name for path in folder.iterdir())


def is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def wait_until_dead(pids):
    wait_until(lambda: not any(map(is_alive, pids)))


def zipped(members, compression=zipfile.ZIP_DEFLATED):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", compression) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return file.getvalue()
