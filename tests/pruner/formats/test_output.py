import errno
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from pruner.errors import PrunerError
from pruner.formats.output import check_suffix, staged_output


def contents(folder):
    return {str(p.relative_to(folder)): p.read_text() for p in folder.rglob("*") if p.is_file()}


def write(destination, files, **options):
    with staged_output(destination, **options) as staged:
        for name, text in files.items():
            path = staged.parent / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text)


OUTPUTS = {
    "file": ["out"],
    "folder": ["out/weights", "out/inner/config"],
    "entry with shards": ["out", "shard-1", "shard-2"],
    "prefix": ["out.index", "out.data", "checkpoint"],
}
each_kind = pytest.mark.parametrize("names", OUTPUTS.values(), ids=OUTPUTS)


@each_kind
def test_only_force_replaces_an_output(tmp_path, names):
    old, new = dict.fromkeys(names, "old"), dict.fromkeys(names, "new")
    write(tmp_path / "out", old)
    with pytest.raises(PrunerError, match="--force"):
        write(tmp_path / "out", new)
    assert contents(tmp_path) == old
    write(tmp_path / "out", new, force=True)
    assert contents(tmp_path) == new


@each_kind
def test_a_disk_that_fills_at_the_last_moment_keeps_the_old_output(tmp_path, names, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    old = dict.fromkeys(names, "old")
    write(tmp_path / "out", old)
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(PrunerError, match="No space left"):
        write(tmp_path / "out", dict.fromkeys(names, "new"), force=True)
    assert contents(tmp_path) == old


@pytest.mark.parametrize("failing", range(6))
def test_an_interrupt_while_publishing_restores_the_old_files(tmp_path, monkeypatch, failing):
    old = dict.fromkeys(OUTPUTS["entry with shards"], "old")
    write(tmp_path / "out", old)
    rename, calls = Path.rename, iter(range(100))

    def interrupted(source, target):
        if (tmp_path / "out").exists():  # What a reader would find after a kill at this moment.
            assert {(tmp_path / name).read_text() for name in old} == {"old"}
        if next(calls) == failing:
            raise KeyboardInterrupt
        return rename(source, target)

    monkeypatch.setattr(Path, "rename", interrupted)
    with pytest.raises(KeyboardInterrupt):
        write(tmp_path / "out", dict.fromkeys(old, "new"), force=True)
    assert contents(tmp_path) == old


def test_a_killed_run_leaves_no_output_and_the_next_clears_up(tmp_path):
    script = (
        "import os, sys; from pruner.formats.output import staged_output\n"
        "with staged_output(sys.argv[1]) as path:\n"
        "    path.write_text('half'); os.kill(os.getpid(), 9)"
    )
    killed = subprocess.run([sys.executable, "-c", script, tmp_path / "out"], check=False)
    assert killed.returncode == -signal.SIGKILL
    assert not (tmp_path / "out").exists()
    write(tmp_path / "out", {"out": "whole"})
    assert [path.name for path in tmp_path.iterdir()] == ["out"]


def test_runs_can_share_a_folder(tmp_path):
    with staged_output(tmp_path / "first") as first:
        first.write_text("1")
        write(tmp_path / "second", {"second": "2"})
    assert contents(tmp_path) == {"first": "1", "second": "2"}


@pytest.mark.parametrize("name", ["models/in", "models", "link", "hard", "models/../models/in"])
def test_the_input_is_never_replaced(tmp_path, name):
    source = tmp_path / "models/in"
    write(source, {"in": "dense"})
    (tmp_path / "link").symlink_to(source)
    (tmp_path / "hard").hardlink_to(source)
    with pytest.raises(PrunerError, match="would replace the input"):
        write(tmp_path / name, {}, inputs=[source], force=True)


def test_a_sibling_never_replaces_the_input(tmp_path):
    write(tmp_path / "shard", {"shard": "dense"})
    with pytest.raises(PrunerError, match="would replace the input"):
        write(tmp_path / "out", {"out": "", "shard": ""}, inputs=[tmp_path / "shard"], force=True)
    assert contents(tmp_path) == {"shard": "dense"}


def test_an_input_folder_gains_no_files(tmp_path):
    with pytest.raises(PrunerError, match="inside the input"):
        write(tmp_path / "out", {"out": ""}, inputs=[tmp_path])


@pytest.mark.parametrize("written", ["out", "out/weights"])
def test_force_does_not_empty_an_unrelated_folder(tmp_path, written):
    write(tmp_path / "out", {"out/thesis.tex": "years"})
    with pytest.raises(PrunerError, match=r"thesis\.tex|is a folder"):
        write(tmp_path / "out", {written: ""}, force=True)
    assert contents(tmp_path) == {"out/thesis.tex": "years"}


def test_an_empty_folder_needs_no_force(tmp_path):
    (tmp_path / "out").mkdir()
    write(tmp_path / "out", {"out/weights": "new"})
    assert contents(tmp_path) == {"out/weights": "new"}


def test_the_working_folder_and_special_files_are_not_replaced(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    os.mkfifo("pipe")
    with pytest.raises(PrunerError, match="name a path inside"):
        write(".", {}, force=True)
    with pytest.raises(PrunerError, match="not a regular file"):
        write("pipe", {}, force=True)


def test_missing_parents_are_made_only_on_success(tmp_path):
    with pytest.raises(ZeroDivisionError), staged_output(tmp_path / "a/b/out"):
        raise ZeroDivisionError
    assert not any(tmp_path.iterdir())
    write(tmp_path / "a/b/out", {"out": "new"})
    assert contents(tmp_path) == {"a/b/out": "new"}


def test_permissions_are_those_of_any_new_file(tmp_path):
    write(tmp_path / "out", {"out/file": ""})
    (tmp_path / "plain").mkdir()
    (tmp_path / "plain/file").write_text("")
    for ours, plain in (("out", "plain"), ("out/file", "plain/file")):
        assert (tmp_path / ours).stat().st_mode == (tmp_path / plain).stat().st_mode


def test_a_name_cannot_promise_another_format():
    check_suffix("model-0.5", ".npz")
    check_suffix("MODEL.NPZ", ".npz")
    with pytest.raises(PrunerError, match=r"a \.npz file"):
        check_suffix("model.keras", ".npz")
