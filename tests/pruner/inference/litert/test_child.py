import os
import sys
from contextlib import closing
from pathlib import Path

import pytest

from pruner.inference.litert.child import Child, ChildError


def test_results_errors_and_a_crash_reach_the_parent():
    with closing(Child("os")) as child:
        assert child.call(os.getpid) != os.getpid()
        assert child.call(os.write, 1, b"what a library prints") == 21
        with pytest.raises(ChildError, match="invalid literal"):
            child.call(int, "x")
        for _ in range(2):
            with pytest.raises(ChildError, match="crashed, with status 7"):
                child.call(os._exit, 7)


def test_a_module_in_the_current_folder_is_not_imported(tmp_path, monkeypatch):
    monkeypatch.setattr("sys.path", [str(Path(entry).resolve()) for entry in sys.path])
    monkeypatch.chdir(tmp_path)
    (tmp_path / "pickle.py").write_text("raise SystemExit(1)")
    with closing(Child("os")) as child:
        assert child.call(abs, -1) == 1


def test_a_process_is_reused_and_replaced_after_a_crash():
    with closing(Child("os")) as child:
        first = child.call(os.getpid)
        assert child.call(os.getpid) == first
        with pytest.raises(ChildError):
            child.call(os._exit, 7)
        with child.running() as process:
            assert child.call(os.getpid) == process.pid != first
    assert process.poll() is not None


def test_an_idle_process_ends(monkeypatch):
    monkeypatch.setattr("pruner.inference.litert.child._IDLE_SECONDS", 0)
    with closing(Child("os")) as child:
        with child.running() as process:
            assert child.call(os.getpid) == process.pid
        assert process.wait(60) != 0
