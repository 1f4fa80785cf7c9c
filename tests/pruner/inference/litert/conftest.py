import warnings
from contextlib import nullcontext

import pytest

from pruner import PruningWarning
from pruner.inference.litert import interpreter
from pruner.inference.litert.child import Child


@pytest.fixture(scope="session")
def shared_child():
    with Child(interpreter.__name__) as child:
        child.call(exec, f"import {interpreter.__name__} as timed; timed._BURST_SECONDS = 0", {})
        yield child


@pytest.fixture
def exporting(shared_child, tmp_path, monkeypatch):
    """An empty folder, warnings as errors, and one child for all exports: it starts slowly."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("pruner.inference.litert.export.Child", lambda _: nullcontext(shared_child))
    warnings.simplefilter("error", PruningWarning)
