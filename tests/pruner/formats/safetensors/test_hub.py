import shutil
from functools import partial

import huggingface_hub
import pytest
from huggingface_hub.utils import filter_repo_objects
from safetensors.numpy import save_file

from pruner import PrunerError, Recipe, pack, prune_checkpoint
from pruner.formats import open_checkpoint
from tests.pruner.formats.safetensors.samples import files_in, sample_tensors, save_shards

NEEDED = ["config.json", "merges.txt", "tokenizer.model", "2_Dense/model.safetensors"]
NOT_NEEDED = ["pytorch_model.bin", "onnx/config.json", "original/model.safetensors", "demo.mp4"]


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Stands in for the client: `remote` is the repository and `c0ffee` its cached snapshot."""
    remote, snapshot = tmp_path / "remote", tmp_path / "c0ffee"
    for name in NEEDED + NOT_NEEDED:
        (remote / name).parent.mkdir(parents=True, exist_ok=True)
        (remote / name).write_text("")

    def snapshot_download(repository, revision, **patterns):
        if repository != "org/name" or revision not in (None, "v1", snapshot.name):
            raise OSError("Repository Not Found")
        for name in filter_repo_objects(files_in(remote), **patterns):
            (snapshot / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(remote / name, snapshot / name)
        return str(snapshot)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", snapshot_download)
    return remote, snapshot


@pytest.mark.parametrize("weights", ["model.safetensors", "unusual.safetensors", "shards"])
@pytest.mark.parametrize("address", ["hf://org/name", "hf://org/name@v1"])
def test_fetches_one_copy_of_the_weights(hub, weights, address):
    remote, snapshot = hub
    if weights == "shards":
        save_shards(remote, sample_tensors())
    else:
        save_file(sample_tensors(), remote / weights)
    expected = files_in(remote).keys() - set(NOT_NEEDED)
    if weights != "unusual.safetensors":
        (remote / "consolidated.safetensors").write_text("")
    with open_checkpoint(address) as checkpoint:
        assert {info.name for info in checkpoint.tensors} == sample_tensors().keys()
    assert files_in(snapshot).keys() == expected


@pytest.mark.parametrize(
    ("address", "message"),
    [
        ("hf://org/name", "no safetensors weights"),
        ("hf://org/absent", "Not Found"),
        ("hf://org/name/absent", "does not exist"),
        ("hf://org/name/absent.safetensors", "does not exist"),
        ("hf://org/name@v1/unet", "optional /folder and then an optional @revision"),
        ("hf://org/name/../other", "not of the form"),
    ],
)
def test_bad_addresses_are_explained(hub, address, message):
    with pytest.raises(PrunerError, match=message), open_checkpoint(address):
        pass


@pytest.mark.parametrize(
    "address", ["unet", "unet/@v1", "unet/model.safetensors.index.json", "unet/part-0.safetensors"]
)
def test_fetches_only_the_part_that_is_named(hub, address):
    remote, snapshot = hub
    save_shards(remote / "unet", sample_tensors())
    save_file({"other.weight": sample_tensors()["fc1.weight"]}, remote / "model.safetensors")
    with open_checkpoint(f"hf://org/name/{address}") as checkpoint:
        assert "fc1.weight" in {info.name for info in checkpoint.tensors}
    assert all(name.startswith("unet/") for name in files_in(snapshot))


def test_fetches_the_weights_that_the_config_names_and_a_pickled_part(hub):
    remote, snapshot = hub
    (remote / "config.json").write_text('{"transformers_weights": "tuned.safetensors"}')
    save_file(sample_tensors(), remote / "tuned.safetensors")
    (remote / "3_Dense").mkdir()
    for name in ("2_Dense/config.json", "3_Dense/config.json", "3_Dense/pytorch_model.bin"):
        (remote / name).write_text("")
    expected = files_in(remote).keys() - set(NOT_NEEDED)
    for name in ("model.safetensors", "2_Dense/pytorch_model.bin"):
        (remote / name).write_text("")
    with open_checkpoint("hf://org/name"):
        assert files_in(snapshot).keys() == expected


@pytest.mark.parametrize(
    "write", [pack, partial(prune_checkpoint, recipe=Recipe(sparsity=0.5))], ids=["pack", "prune"]
)
def test_an_existing_output_is_refused_before_the_download(hub, tmp_path, write):
    remote, snapshot = hub
    save_file(sample_tensors(), remote / "model.safetensors")
    (tmp_path / "out.safetensors").touch()
    with pytest.raises(PrunerError, match="--force"):
        write("hf://org/name", tmp_path / "out.safetensors")
    assert not snapshot.exists()
