from functools import partial

import pytest

from pruner.api.jobs import processes
from tests.api.jobs.helpers import STAND_IN
from tests.api.servers import serving_in_thread


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "jobs"


@pytest.fixture
def stand_in(monkeypatch):
    monkeypatch.setattr(processes, "WORKER", STAND_IN)


@pytest.fixture
def serve(folder):
    """Starts a server on `folder`, with the given settings."""
    return partial(serving_in_thread, jobs_dir=folder)
