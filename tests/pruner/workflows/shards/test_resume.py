import errno
import os
import pickle
import subprocess
import sys
from contextlib import nullcontext

import numpy as np
import pytest
from safetensors.numpy import load_file

from pruner import PrunerError, PruningWarning, Recipe, prune_checkpoint
from pruner.formats.safetensors.shard import Shard
from tests.pruner.formats.safetensors.samples import INDEX, as_bits, files_in
from tests.pruner.workflows.shards.samples import SHARDS, names_in, save_model, tied_tensors

pytestmark = pytest.mark.filterwarnings("ignore:.*loses all its weights")
RECIPE = Recipe(sparsity=0.6, block=(2, 2), pooling="max", allocation="global")


@pytest.fixture
def model(tmp_path):
    return save_model(tmp_path / "model", tied_tensors())


@pytest.fixture
def shards_read(monkeypatch):
    names, read = set(), Shard.read

    def watched(self, name):
        names.add(self.path.name)
        return read(self, name)

    monkeypatch.setattr(Shard, "read", watched)
    return names


def stop_in_third_shard(model, output, error=KeyboardInterrupt, raised=KeyboardInterrupt):
    write_copy = Shard.write_copy

    def failing(self, *arguments):
        write_copy(self, *arguments)
        if self.path.name == "part-2.safetensors":
            raise error

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Shard, "write_copy", failing)
        with pytest.warns(PruningWarning, match="again to resume"), pytest.raises(raised):
            prune_checkpoint(model, output, RECIPE)


@pytest.mark.slow
@pytest.mark.parametrize("allocation", ["uniform", "global", "erk"])
@pytest.mark.parametrize("sparsity", [0.1, 0.37, 0.9])
def test_shards_are_pruned_as_one_file_is(model, tmp_path, allocation, sparsity):
    recipe = Recipe(sparsity=sparsity, block=(2, 2), pooling="max", allocation=allocation)
    np.savez(tmp_path / "whole.npz", **tied_tensors())
    prune_checkpoint(tmp_path / "whole.npz", tmp_path / "out.npz", recipe)
    prune_checkpoint(model, tmp_path / "out", recipe)
    shards = map(load_file, (tmp_path / "out").glob("*.safetensors"))
    pruned = {name: values for shard in shards for name, values in shard.items()}
    assert as_bits(pruned) == as_bits(np.load(tmp_path / "out.npz"))


@pytest.mark.slow
@pytest.mark.parametrize("output", ["out", f"beside/{INDEX}", "new/folders/out"])
@pytest.mark.parametrize(
    "errors", [(), (OSError(errno.ENOSPC, "No space"), PrunerError)], ids=["interrupt", "full"]
)
def test_a_stopped_run_resumes_from_its_finished_shards(
    model, tmp_path, shards_read, output, errors
):
    unbroken, broken = tmp_path / "unbroken", tmp_path / "broken"
    broken.mkdir()
    expected = prune_checkpoint(model, unbroken / output, RECIPE)
    stop_in_third_shard(model, broken / output, *errors)
    assert all(name.startswith(".pruner-unfinished") for name in names_in(broken))
    assert not any(broken.rglob(INDEX))

    shards_read.clear()
    steps = []
    report = prune_checkpoint(model, broken / output, RECIPE, progress=lambda *s: steps.append(s))
    assert shards_read == {"part-2.safetensors", "part-3.safetensors"}
    assert report == expected
    assert files_in(broken) == files_in(unbroken)
    assert steps == sorted(steps)
    assert steps[-1] == (report.selected, report.selected)


@pytest.mark.slow
@pytest.mark.parametrize("change", ["recipe", "input"])
def test_a_changed_recipe_or_input_starts_again(model, tmp_path, shards_read, change):
    stop_in_third_shard(model, tmp_path / "out")
    recipe = RECIPE
    if change == "recipe":
        recipe = RECIPE.model_copy(update={"sparsity": 0.3})
    else:  # The same size and the same time, as after `cp -p`.
        shard = model / "part-0.safetensors"
        before = shard.stat()
        shard.write_bytes(shard.read_bytes()[:-4] + np.float32(9).tobytes())
        os.utime(shard, ns=(before.st_atime_ns, before.st_mtime_ns))
    shards_read.clear()
    prune_checkpoint(model, tmp_path / "out", recipe)
    assert len(shards_read) == SHARDS
    prune_checkpoint(model, tmp_path / "fresh", recipe)
    assert files_in(tmp_path / "out") == files_in(tmp_path / "fresh")
    assert names_in(tmp_path) == ["fresh", "model", "out"]


@pytest.mark.slow
def test_a_killed_process_resumes_though_another_run_came_between(model, tmp_path, shards_read):
    program = f"""
import os, sys, pruner
def die(done, total):
    if done > 0.8 * total:
        os.kill(os.getpid(), 9)
recipe = pruner.Recipe.model_validate_json({RECIPE.model_dump_json()!r})
pruner.prune_checkpoint(*sys.argv[1:], recipe, progress=die)
"""
    killed = subprocess.run([sys.executable, "-c", program, model, tmp_path / "out"])
    assert killed.returncode == -9
    assert not (tmp_path / "out").exists()
    prune_checkpoint(model, tmp_path / "fresh", RECIPE)
    shards_read.clear()
    prune_checkpoint(model, tmp_path / "out", RECIPE)
    assert shards_read == {"part-3.safetensors"}
    assert files_in(tmp_path / "out") == files_in(tmp_path / "fresh")
    assert names_in(tmp_path) == ["fresh", "model", "out"]


def test_a_bad_input_leaves_nothing(tmp_path):
    tensors = tied_tensors()
    tensors["fc7.weight"][0, 0] = np.nan
    with pytest.raises(PrunerError, match=r"fc7\.weight holds NaN"):
        prune_checkpoint(
            save_model(tmp_path / "model", tensors), tmp_path / "out", Recipe(sparsity=0.5)
        )
    assert names_in(tmp_path) == ["model"]


@pytest.mark.parametrize("other", [RECIPE, Recipe(sparsity=0.1)], ids=["same", "different"])
def test_a_second_run_to_the_same_output_is_refused(model, tmp_path, other):
    def intrude(done, total):
        with pytest.raises(PrunerError, match="another run is writing"):
            prune_checkpoint(model, tmp_path / "out", other)

    assert prune_checkpoint(model, tmp_path / "out", RECIPE, progress=intrude).removed
    assert names_in(tmp_path) == ["model", "out"]


def test_workers_return_summaries_whose_size_ignores_the_weights(tmp_path, monkeypatch):
    sizes = []

    def workers(tasks):
        for task in tasks:
            sent = pickle.dumps(task)
            returned = pickle.dumps(pickle.loads(sent)())
            sizes.append(max(len(sent), len(returned)))
            yield pickle.loads(returned)

    monkeypatch.setattr("pruner.workflows.checkpoint.ray_workers", lambda _: nullcontext(workers))
    weight = np.random.default_rng(0).normal(size=(1024, 1024)).astype(np.float32)
    model = save_model(tmp_path / "model", {"a.weight": weight, "b.weight": weight})
    recipe = Recipe(sparsity=0.3, allocation="global")
    report = prune_checkpoint(model, tmp_path / "out", recipe, ray="auto")
    assert report.removed == round(0.3 * 2 * weight.size)
    assert max(sizes) < 600_000 < weight.nbytes
