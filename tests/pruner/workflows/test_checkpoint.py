import json

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

from pruner import Recipe, compute_mask, prune_checkpoint
from pruner.errors import PrunerError, PruningWarning
from tests.pruner.formats.safetensors.samples import (
    FLOATS,
    INDEX,
    as_bits,
    files_in,
    sample_tensors,
    save_shards,
)
from tests.pruner.full_disk import disk_full_after

OPTIONS = {"sparsity": 0.5, "block": (4, 2)}
RECIPE = Recipe(**OPTIONS)
LAYOUTS = {"conv.weight": "oiss", "fc1.weight": "oi", "fc2.weight": "oi"}


def pruned_in_memory(tensors):
    pruned = {name: values.copy() for name, values in tensors.items()}
    for name, layout in LAYOUTS.items():
        pruned[name][~compute_mask(tensors[name], layout=layout, **OPTIONS).numpy()] = 0
    return pruned


@pytest.fixture
def source(tmp_path):
    save_file(sample_tensors(), tmp_path / "in.safetensors")
    return tmp_path / "in.safetensors"


@pytest.fixture
def output(tmp_path):
    return tmp_path / "out.safetensors"


@pytest.mark.parametrize("dtype", FLOATS)
def test_safetensors_equals_pruning_in_memory(source, output, dtype):
    tensors, metadata = sample_tensors(dtype), {"format": "pt"}
    save_file(tensors, source, metadata)
    original = source.read_bytes()
    report = prune_checkpoint(source, output, RECIPE)
    loaded = load_file(output)
    assert as_bits(loaded) == as_bits(pruned_in_memory(tensors))
    assert report.removed == sum(np.count_nonzero(loaded[name] == 0) for name in LAYOUTS)
    with safe_open(output, "numpy") as file:
        assert file.metadata() == metadata
    assert source.read_bytes() == original


@pytest.mark.parametrize("dtype", FLOATS)
def test_npz_equals_pruning_in_memory(tmp_path, dtype):
    tensors = sample_tensors(dtype)
    np.savez(tmp_path / "in.npz", **tensors)
    np.savez(tmp_path / "expected.npz", **pruned_in_memory(tensors))
    prune_checkpoint(tmp_path / "in.npz", tmp_path / "out.npz", RECIPE)
    with np.load(tmp_path / "out.npz") as loaded, np.load(tmp_path / "expected.npz") as expected:
        assert as_bits(loaded) == as_bits(expected)


@pytest.mark.parametrize("entry", ["in", f"in/{INDEX}"])
def test_shards_equal_pruning_in_memory(tmp_path, entry):
    tensors = sample_tensors()
    index = save_shards(tmp_path / "in", tensors)
    prune_checkpoint(tmp_path / entry, tmp_path / "out", RECIPE)
    assert (tmp_path / "out" / INDEX).read_bytes() == index.read_bytes()
    shards = json.loads(index.read_text())["weight_map"]
    loaded = {name: load_file(tmp_path / "out" / shard)[name] for name, shard in shards.items()}
    assert as_bits(loaded) == as_bits(pruned_in_memory(tensors))


def test_global_allocation_spans_shards(tmp_path):
    tensors = {"a.weight": np.arange(1.0, 17).reshape(4, 4), "b.weight": np.full((4, 4), 12.5)}
    recipe = Recipe(sparsity=0.25, allocation="global")
    report = prune_checkpoint(save_shards(tmp_path / "in", tensors), tmp_path / "out", recipe)
    assert (report["a.weight"].removed, report["b.weight"].removed) == (8, 0)


def test_a_layer_gets_the_same_mask_from_pytorch_keras_and_gpt2(source, output):
    kernel = np.random.default_rng(0).normal(size=(8, 24))
    tensors = {"fc.weight": kernel.T.copy(), "fc/kernel": kernel, "h.0.attn.c_attn.weight": kernel}
    save_file(tensors, source)
    prune_checkpoint(source, output, Recipe(sparsity=0.5, block=(4, 1)))
    scores = np.abs(kernel).reshape(2, 4, 24).mean(axis=1)
    expected = kernel * (scores > np.median(scores)).repeat(4, axis=0)
    for name, values in load_file(output).items():
        np.testing.assert_array_equal(values.T if name == "fc.weight" else values, expected)


def test_a_dry_run_reads_no_weights_and_writes_nothing(source, output):
    save_file({"fc.weight": np.full((8, 8), np.nan)}, source)
    report = prune_checkpoint(source, output, RECIPE, dry_run=True)
    assert (report.dry_run, report.removed) == (True, 32)
    assert list(source.parent.iterdir()) == [source]


def test_progress_counts_up_to_the_selected_weights(source, output):
    calls = []
    report = prune_checkpoint(source, output, RECIPE, progress=lambda *call: calls.append(call))
    assert calls == sorted(set(calls))
    assert (calls[0], calls[-1]) == ((0, report.selected), (report.selected, report.selected))


def test_an_existing_output_needs_force(source, output):
    output.write_text("old")
    with pytest.raises(PrunerError, match="--force"):
        prune_checkpoint(source, output, RECIPE)
    prune_checkpoint(source, output, RECIPE, force=True)
    assert load_file(output).keys() == sample_tensors().keys()


@pytest.mark.parametrize(
    ("name", "recipe", "message"),
    [
        ("in.safetensors", RECIPE, "would replace the input"),
        ("out.npz", RECIPE, "cannot be named"),
        ("out.safetensors", Recipe(threshold=1e-30), "would prune nothing"),
        ("out.safetensors", Recipe(sparsity=0.5, calibration={"data": "x.npz"}), "keras"),
    ],
)
def test_a_refusal_changes_nothing(source, name, recipe, message, monkeypatch):
    monkeypatch.chdir(source.parent)
    np.savez("x.npz", np.ones((8, 4)))
    before = files_in(source.parent)
    with pytest.raises(PrunerError, match=message):
        prune_checkpoint(source, source.with_name(name), recipe, force=True)
    assert files_in(source.parent) == before


@pytest.mark.parametrize(("save", "suffix"), [(save_file, "safetensors"), (None, "npz")])
def test_nan_in_a_late_tensor_leaves_no_output(tmp_path, save, suffix):
    tensors, source = sample_tensors(), tmp_path / f"in.{suffix}"
    tensors["fc2.weight"][0, 0] = np.nan
    save(tensors, source) if save else np.savez(source, **tensors)
    with pytest.raises(PrunerError, match=r"fc2\.weight"):
        prune_checkpoint(source, source.with_stem("out"), RECIPE)
    assert list(tmp_path.iterdir()) == [source]


@pytest.mark.parametrize("share", [0.3, 0.99])
def test_running_out_of_space_keeps_the_old_output(source, output, share):
    save_file({f"fc{n}.weight": np.ones((256, 256)) for n in range(3)}, source)
    output.write_text("old")
    size = int(share * source.stat().st_size)
    with pytest.raises(PrunerError, match="was not written"), disk_full_after(size):
        prune_checkpoint(source, output, RECIPE, force=True)
    assert sorted(source.parent.iterdir()) == [source, output]
    assert output.read_text() == "old"


def test_an_emptied_layer_warns_at_the_caller(source, output):
    recipe = Recipe(sparsity=0.5, rules=[{"match": "fc2.*", "threshold": 100}])
    with pytest.warns(PruningWarning, match=r"fc2\.weight") as caught:
        prune_checkpoint(source, output, recipe)
    assert caught[0].filename == __file__
