import warnings

import pytest

from pruner import PruningWarning


@pytest.fixture
def exporting(tmp_path, monkeypatch):
    """An empty folder, and warnings as errors."""
    monkeypatch.chdir(tmp_path)
    warnings.simplefilter("error", PruningWarning)
