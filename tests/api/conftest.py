import pytest

from benchmarks.api_client import SERVE, client_for, serving
from tests.api.servers import serving_in_thread


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    """One `pruner serve` process, with jobs and otherwise its default settings."""
    with serving(*SERVE, "--jobs-dir", str(tmp_path_factory.mktemp("jobs"))) as running:
        yield running


@pytest.fixture(scope="session")
def client(server):
    with client_for(server.port) as session:
        yield session


@pytest.fixture(scope="session")
def strict():
    """A client of a server whose limits small requests can reach."""
    limits = {"max_body": "64KiB", "max_json": "16KiB", "max_output": "128KiB", "max_rank": 5}
    with serving_in_thread(**limits) as session:
        yield session
