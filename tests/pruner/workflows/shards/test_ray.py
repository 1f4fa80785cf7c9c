"""Against a real cluster on loopback."""

import os
import socket
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import ray

from benchmarks.ray_cluster import local_cluster
from pruner import PrunerError, PruningWarning, Recipe, prune_checkpoint
from pruner.workflows.shards import run
from pruner.workflows.shards.tasks import PruneTask
from tests.pruner.formats.safetensors.samples import files_in
from tests.pruner.workflows.shards.samples import names_in, save_model, tied_tensors

pytestmark = pytest.mark.filterwarnings("ignore:.*loses all its weights")
RECIPE = Recipe(sparsity=0.6, block=(2, 2), pooling="max", allocation="global")


@pytest.fixture(scope="module")
def address():
    with local_cluster(workers=2) as address:
        yield address


@pytest.fixture(scope="module")
def joined(address):
    """One session for many tests, so that its workers import TensorFlow once."""
    ray.init(address, log_to_driver=False)
    yield address
    ray.shutdown()


@pytest.fixture
def model(tmp_path):
    return save_model(tmp_path / "model", tied_tensors())


def with_fault(monkeypatch, fault):
    """Make the workers call `fault` in the middle of writing the last shard."""

    @dataclass(frozen=True)
    class Faulty(PruneTask):
        def __call__(self):
            if self.shard.path.name == "part-3.safetensors":
                vars(self)["on_pruned"] = lambda _: fault(self)
            return super().__call__()

    monkeypatch.setattr(run, "PruneTask", Faulty)


@pytest.mark.slow
def test_the_command_writes_what_a_local_run_does(address, model, tmp_path):
    (tmp_path / "recipe.yaml").write_text(RECIPE.model_dump_json())
    command = [sys.executable, "-m", "pruner", "prune", "recipe.yaml", "--json", "--ray", address]
    printed = subprocess.check_output(
        [*command, "--input", "model", "--output", "out"],
        cwd=tmp_path,
        text=True,
        timeout=240,
    )
    local = prune_checkpoint(model, tmp_path / "local", RECIPE)
    assert printed.strip() == local.model_dump_json(indent=2)
    assert files_in(tmp_path / "out") == files_in(tmp_path / "local")


@pytest.mark.slow
@pytest.mark.parametrize("allocation", ["uniform", "global", "erk"])
@pytest.mark.parametrize("source", ["", "part-0.safetensors"], ids=["folder", "file"])
def test_bytes_and_report_match_a_local_run(joined, model, tmp_path, allocation, source):
    recipe = RECIPE.model_copy(update={"allocation": allocation})
    remote = prune_checkpoint(model / source, tmp_path / "remote" / source, recipe, ray=joined)
    assert remote == prune_checkpoint(model / source, tmp_path / "local" / source, recipe)
    assert files_in(tmp_path / "remote") == files_in(tmp_path / "local")


@pytest.mark.slow
def test_a_task_sees_no_gpu(joined, model, tmp_path, monkeypatch):
    devices = tmp_path / "devices"
    with_fault(
        monkeypatch, lambda _: devices.write_text(os.environ.get("CUDA_VISIBLE_DEVICES", ""))
    )
    prune_checkpoint(model, tmp_path / "out", RECIPE, ray=joined)
    assert devices.read_text() == "-1"


def test_an_error_in_the_input_reads_as_it_does_locally(joined, tmp_path):
    tensors = tied_tensors()
    tensors["fc7.weight"][0, 0] = np.inf
    model = save_model(tmp_path / "model", tensors)
    with pytest.raises(PrunerError, match=r"^fc7\.weight holds NaN or infinity[^\n]*$"):
        prune_checkpoint(model, tmp_path / "out", RECIPE, ray=joined)
    assert names_in(tmp_path) == ["model"]


@pytest.mark.slow
def test_a_failed_run_resumes_on_ray(joined, model, tmp_path, monkeypatch):
    def lose_storage(task):
        deadline = time.monotonic() + 60
        while len(list(task.scratch.glob("*.rows"))) < 3:
            if time.monotonic() > deadline:
                raise OSError("the other shards were never finished")
            time.sleep(0.05)
        raise OSError("stale file handle")

    with_fault(monkeypatch, lose_storage)
    with pytest.warns(PruningWarning, match="resume"), pytest.raises(PrunerError, match="stale"):
        prune_checkpoint(model, tmp_path / "out", RECIPE, ray=joined)
    assert not (tmp_path / "out").exists()
    finished = {p.name: p.stat().st_mtime_ns for p in tmp_path.glob(".*/new/out/*.safetensors")}
    assert len(finished) == 3

    monkeypatch.undo()
    prune_checkpoint(model, tmp_path / "out", RECIPE, ray=joined)
    assert finished == {name: (tmp_path / "out" / name).stat().st_mtime_ns for name in finished}
    prune_checkpoint(model, tmp_path / "local", RECIPE)
    assert files_in(tmp_path / "out") == files_in(tmp_path / "local")


@pytest.mark.slow
def test_a_killed_worker_is_retried(joined, model, tmp_path, monkeypatch):
    mark = str(tmp_path / "killed")

    def die_once(_):
        if not Path(mark).exists():
            Path(mark).touch()
            os.kill(os.getpid(), 9)

    with_fault(monkeypatch, die_once)
    prune_checkpoint(model, tmp_path / "out", RECIPE, ray=joined)
    assert names_in(tmp_path) == ["killed", "model", "out"]
    prune_checkpoint(model, tmp_path / "local", RECIPE)
    assert files_in(tmp_path / "out") == files_in(tmp_path / "local")


@pytest.mark.parametrize(
    ("wrong", "cause"),
    [
        ("127.0.0.1:{closed}", "no Ray cluster can be joined"),
        ("local", "HOST:PORT"),
        ("", "HOST:PORT"),
        ("127.0.0.1:port", "HOST:PORT"),
        ("ray://127.0.0.1:{closed}", "HOST:PORT"),
    ],
)
def test_a_wrong_address_is_refused(model, tmp_path, monkeypatch, wrong, cause):
    monkeypatch.setattr(ray, "is_initialized", lambda: False)
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        address = wrong.format(closed=unheard.getsockname()[1])
        with pytest.raises(PrunerError, match=cause):
            prune_checkpoint(model, tmp_path / "out", RECIPE, ray=address)
    assert names_in(tmp_path) == ["model"]


@pytest.mark.slow
def test_other_formats_are_refused(tmp_path):
    np.savez(tmp_path / "in.npz", **tied_tensors())
    with pytest.raises(PrunerError, match="only safetensors"):
        prune_checkpoint(tmp_path / "in.npz", tmp_path / "out.npz", RECIPE, ray="auto")


@pytest.mark.slow
def test_only_the_flag_needs_ray(model, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    assert prune_checkpoint(model, tmp_path / "out", RECIPE).removed
    with pytest.raises(PrunerError, match=r"pip install '\.\[ray\]'"):
        prune_checkpoint(model, tmp_path / "other", RECIPE, ray="auto")
