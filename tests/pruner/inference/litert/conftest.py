import warnings

import pytest

from pruner import PruningWarning
from pruner.inference.litert import interpreter, runtime


@pytest.fixture
def exporting(tmp_path, monkeypatch):
    """An empty folder, warnings as errors, and the briefest timings."""
    patch = f"import {interpreter.__name__} as timed; timed._BURST_SECONDS = 0"
    runtime._CHILD.call(exec, patch, {})
    monkeypatch.chdir(tmp_path)
    warnings.simplefilter("error", PruningWarning)
