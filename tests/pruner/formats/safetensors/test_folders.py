"""Model folders as they are found on disks."""

import json

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from pruner import PrunerError, PruningWarning, Recipe, pack, prune_checkpoint, unpack
from tests.pruner.formats.safetensors.samples import INDEX, files_in, sample_tensors, save_shards

RECIPE = Recipe(sparsity=0.5)
VARIANTS = ["model.safetensors.index.fp16.json", "unet.safetensors.fp16.index.json"]


@pytest.fixture
def model(tmp_path):
    return save_shards(tmp_path / "in", sample_tensors()).parent


def zeros_in(path):
    return np.mean(load_file(path)["fc1.weight"] == 0)


def add(folder, *names, content=b"x"):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("by_folder", [False, True])
def test_the_index_of_a_variant_is_read(model, tmp_path, variant, by_folder):
    index = (model / INDEX).rename(model / variant)
    prune_checkpoint(model if by_folder else index, tmp_path / "out", RECIPE)
    assert files_in(tmp_path / "out").keys() == files_in(model).keys()
    assert zeros_in(tmp_path / "out/part-0.safetensors") == 0.5


def test_shards_are_named_after_a_variant(model):
    prune_checkpoint(model / INDEX, model / VARIANTS[0], RECIPE)
    assert zeros_in(model / "model.fp16-00001-of-00002.safetensors") == 0.5


@pytest.mark.parametrize("named", ["tuned.safetensors", "weights/tuned.safetensors", INDEX])
def test_the_weights_that_the_config_names_are_pruned(model, tmp_path, named):
    (model / "weights").mkdir()
    for name in {"model.safetensors", named} - {INDEX}:
        save_file(sample_tensors(), model / name)
    (model / "config.json").write_text(json.dumps({"transformers_weights": named}))
    with pytest.warns(PruningWarning, match=r"left out.* model\.safetensors"):
        prune_checkpoint(model, tmp_path / "out", RECIPE)
    assert zeros_in(tmp_path / "out" / named.replace(INDEX, "part-0.safetensors")) == 0.5
    assert not (tmp_path / "out/model.safetensors").exists()


@pytest.mark.parametrize("named", ["absent.safetensors", "../a.safetensors", "model.bin", 3])
def test_a_config_that_names_no_weights_of_the_folder_is_refused(model, tmp_path, named):
    save_file(sample_tensors(), tmp_path / "a.safetensors")
    (model / "config.json").write_text(json.dumps({"transformers_weights": named}))
    with pytest.raises(PrunerError, match=r"config\.json"):
        prune_checkpoint(model, tmp_path / "out", RECIPE)


def test_a_config_that_cannot_be_read_is_named(model, tmp_path):
    (model / "config.json").write_text("{ // a comment")
    with pytest.warns(PruningWarning, match=r"config\.json is not valid JSON"):
        assert prune_checkpoint(model / INDEX, tmp_path / "out", RECIPE).removed


@pytest.mark.filterwarnings("ignore:left out")
@pytest.mark.parametrize(
    "part", ["2_Dense/pytorch_model.bin", "sparse_linear.pt", "adapter_model.safetensors"]
)
def test_other_parts_of_the_model_are_copied_with_a_warning(model, tmp_path, part):
    add(model, part, "3_Dense/model.safetensors", "tokenizer.bin")
    expected = files_in(model).keys()
    add(model, "3_Dense/pytorch_model.bin", "tf_model.h5", "pytorch_model.bin.index.json")
    add(model, "best.pt", content=(model / "part-0.safetensors").read_bytes())
    with pytest.warns(PruningWarning, match=f"copied without pruning.*{part}"):
        prune_checkpoint(model, tmp_path / "out", RECIPE)
    assert files_in(tmp_path / "out").keys() == expected


def test_a_pipeline_lists_its_parts(model, tmp_path):
    with pytest.raises(PrunerError, match="name one of its folders: in"):
        prune_checkpoint(tmp_path, None, RECIPE, dry_run=True)


@pytest.mark.parametrize(
    "links", [{"latest": "."}, {"up": ".."}, {"docs/home": ".."}, {"docs/again": "."}], ids=str
)
def test_a_link_that_leads_back_is_not_followed(model, tmp_path, links):
    add(model, "docs/card.md")
    expected = files_in(model).keys()
    for name, target in links.items():
        (model / name).symlink_to(target)
    prune_checkpoint(model, tmp_path / "out", RECIPE)
    pack(model, tmp_path / "packed.safetensors")
    unpack(tmp_path / "packed.safetensors", tmp_path / "unpacked")
    assert files_in(tmp_path / "out").keys() == files_in(tmp_path / "unpacked").keys() == expected


def test_links_bring_in_other_folders_but_no_dense_copy(model, tmp_path):
    add(tmp_path, "shared/vocab.txt", "in/checkpoint-9/model.safetensors")
    for name, target in {"text": "../shared", "latest": "checkpoint-9", "a": ".", "b": "."}.items():
        (model / name).symlink_to(target)
    (tmp_path / "shared/model").symlink_to(model)
    with pytest.warns(PruningWarning, match="left out.*latest"):
        prune_checkpoint(model, tmp_path / "out", RECIPE)
    shards = {"part-0.safetensors", "part-1.safetensors"}
    assert files_in(tmp_path / "out").keys() == {INDEX, "text/vocab.txt", *shards}
