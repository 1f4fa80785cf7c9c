import os
import sys
from pathlib import Path

import pytest

from pruner.inference.litert.child import Child, ChildError, SharedChild


def test_results_errors_and_a_crash_reach_the_parent():
    with Child("os") as child:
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
    with Child("os") as child:
        assert child.call(abs, -1) == 1


def test_a_shared_child_is_reused_and_replaced_after_a_crash():
    shared = SharedChild("os")
    with shared.borrowed() as child:
        first = child.call(os.getpid)
    with shared.borrowed() as child:
        assert child.call(os.getpid) == first
        with pytest.raises(ChildError):
            child.call(os._exit, 7)
    with shared.borrowed() as child:
        assert child.call(os.getpid) != first
    shared.close()
    assert not child.is_running
