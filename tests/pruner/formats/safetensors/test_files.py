import json

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from pruner.errors import PrunerError, PruningWarning
from pruner.formats import open_checkpoint
from tests.pruner.formats.safetensors.samples import (
    FLOATS,
    INDEX,
    as_bits,
    files_in,
    sample_tensors,
    save_shards,
)


def negate_fc1(source, destination):
    with open_checkpoint(source) as checkpoint:
        checkpoint.write_copy(destination, {"fc1.weight"}, lambda name: -checkpoint.read(name))


def refused(path, message):
    with pytest.raises(PrunerError, match=message), open_checkpoint(path):
        pass


def save_raw(path, header, data):
    text = json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + data)
    return path


@pytest.mark.parametrize("dtype", FLOATS)
def test_reads_aligned_writable_arrays(tmp_path, dtype):
    tensors = sample_tensors(dtype)
    save_file(tensors, tmp_path / "a.safetensors")
    with open_checkpoint(tmp_path / "a.safetensors") as checkpoint:
        read = {info.name: checkpoint.read(info.name) for info in checkpoint.tensors}
    assert as_bits(read) == as_bits(tensors)
    assert all(a.ctypes.data % 64 == 0 and a.flags.writeable for a in read.values() if a.size)


def test_a_copy_differs_only_in_the_replaced_tensor(tmp_path):
    tensors, metadata = sample_tensors(), {"note": "ünïcode"}
    save_file(tensors, tmp_path / "a.safetensors", metadata)
    negate_fc1(tmp_path / "a.safetensors", tmp_path / "b.safetensors")
    weight = tensors["fc1.weight"]
    original = (tmp_path / "a.safetensors").read_bytes()
    expected = original.replace(weight.tobytes(), (-weight).tobytes())
    assert (tmp_path / "b.safetensors").read_bytes() == expected != original


def test_replacement_values_may_be_strided(tmp_path):
    save_file({"w": np.zeros((2, 3))}, tmp_path / "a.safetensors")
    values = np.arange(6.0).reshape(3, 2).T
    with open_checkpoint(tmp_path / "a.safetensors") as checkpoint:
        checkpoint.write_copy(tmp_path / "b.safetensors", {"w"}, lambda _: values)
    np.testing.assert_array_equal(load_file(tmp_path / "b.safetensors")["w"], values)


def test_types_narrower_than_a_byte_are_carried(tmp_path):
    header = {"q": {"dtype": "F4", "shape": [2, 4], "data_offsets": [0, 4]}}
    source = save_raw(tmp_path / "a.safetensors", header, b"abcd")
    negate_fc1(source, tmp_path / "b.safetensors")
    assert (tmp_path / "b.safetensors").read_bytes() == source.read_bytes()


@pytest.mark.parametrize("length", [0, 5, 40, -1])
def test_a_truncated_file_is_refused(tmp_path, length):
    path = tmp_path / "a.safetensors"
    save_file(sample_tensors(), path)
    path.write_bytes(path.read_bytes()[:length])
    refused(path, "truncated")


@pytest.mark.parametrize(
    "lie",
    [{"shape": [10**6, 10**6]}, {"shape": [-1]}, {"data_offsets": [0, 4]}, {"dtype": "F33"}],
)
def test_a_lying_header_is_refused(tmp_path, lie):
    first = {"dtype": "F32", "shape": [1], "data_offsets": [0, 4]}
    header = {"a": first, "b": first | {"data_offsets": [4, 8]} | lie}
    refused(save_raw(tmp_path / "a.safetensors", header, bytes(8)), "damaged")


def test_a_git_lfs_pointer_is_named(tmp_path):
    (tmp_path / "model.safetensors").write_text("version https://git-lfs.github.com/spec/v1\n")
    refused(tmp_path, "git lfs pull")


def test_pickles_and_unknown_paths_are_refused(tmp_path):
    refused(tmp_path / "absent.safetensors", "does not exist")
    refused(tmp_path, "not a known kind")
    (tmp_path / "pytorch_model.bin").write_bytes(b"\x80\x04.")
    refused(tmp_path, "convert it to safetensors")
    refused(tmp_path / "pytorch_model.bin", "convert it to safetensors")


@pytest.mark.parametrize("output", ["out", f"out/{INDEX}"])
def test_shards_keep_their_names_and_index(tmp_path, output):
    index = save_shards(tmp_path / "in", sample_tensors())
    (tmp_path / output).parent.mkdir(exist_ok=True)
    negate_fc1(index, tmp_path / output)
    before, after = files_in(tmp_path / "in"), files_in(tmp_path / "out")
    assert before.keys() == after.keys()
    assert [name for name in before if before[name] != after[name]] == ["part-0.safetensors"]


def test_shards_follow_a_renamed_index(tmp_path):
    tensors = sample_tensors()
    negate_fc1(save_shards(tmp_path, tensors), tmp_path / "new.safetensors.index.json")
    index = json.loads((tmp_path / "new.safetensors.index.json").read_text())
    assert index["metadata"] == {"total": 1}
    assert index["weight_map"]["fc1.weight"] == "new-00001-of-00002.safetensors"
    loaded = {name: load_file(tmp_path / file)[name] for name, file in index["weight_map"].items()}
    assert as_bits(loaded) == as_bits(tensors | {"fc1.weight": -tensors["fc1.weight"]})


def test_shards_cannot_become_one_file(tmp_path):
    with pytest.raises(PrunerError, match="is a folder"):
        negate_fc1(save_shards(tmp_path, sample_tensors()), tmp_path / "one.safetensors")


@pytest.mark.parametrize(
    ("shard", "message"),
    [
        ("../outside.safetensors", "outside its folder"),
        ("{root}/outside.safetensors", "outside its folder"),
        ("..\\outside.safetensors", "outside its folder"),
        ("absent.safetensors", "No such file"),
        ("part-1.safetensors", "does not hold it"),
        ("again.safetensors", "is in both"),
        (7, "weight_map"),
    ],
)
def test_a_lying_index_is_refused(tmp_path, shard, message):
    index = save_shards(tmp_path / "in", sample_tensors())
    for name in ("outside.safetensors", "in/again.safetensors"):
        save_file({"fc1.weight": np.ones((2, 2))}, tmp_path / name)
    content = json.loads(index.read_text())
    content["weight_map"]["fc1.weight"] = shard
    index.write_text(json.dumps(content).replace("{root}", str(tmp_path)))
    refused(index, message)


def test_an_index_may_have_a_byte_order_mark(tmp_path):
    index = save_shards(tmp_path, sample_tensors())
    index.write_text(index.read_text(), encoding="utf-8-sig")
    with open_checkpoint(index) as checkpoint:
        assert {info.name for info in checkpoint.tensors} == sample_tensors().keys()


@pytest.mark.filterwarnings("ignore:copied without pruning")
def test_a_folder_keeps_everything_but_other_copies_of_the_weights(tmp_path):
    source = save_shards(tmp_path / "in", sample_tensors()).parent
    kept = ["config.json", "tokenizer.model", "training_args.bin", "2_Dense/model.safetensors"]
    copies = ["pytorch_model.bin", "consolidated.safetensors", "onnx/model.onnx", ".git/lfs/1"]
    for name in kept + copies:
        (source / name).parent.mkdir(parents=True, exist_ok=True)
        (source / name).write_text(json.dumps(name))
    with pytest.warns(PruningWarning, match="consolidated.safetensors, pytorch_model.bin, onnx"):
        negate_fc1(source, tmp_path / "out")
    written = files_in(tmp_path / "out")
    assert written.keys() == files_in(source).keys() - set(copies)
    assert all(written[name] == json.dumps(name).encode() for name in kept)


def test_a_folder_of_links_gives_real_files(tmp_path):
    save_file(sample_tensors(), tmp_path / "blob-1")
    (tmp_path / "blob-2").write_text("{}")
    (tmp_path / "in").mkdir()
    (tmp_path / "in/model.safetensors").symlink_to("../blob-1")
    (tmp_path / "in/config.json").symlink_to("../blob-2")
    negate_fc1(tmp_path / "in", tmp_path / "out")
    assert [path.is_symlink() for path in (tmp_path / "out").iterdir()] == [False, False]


def test_a_folder_can_give_its_weights_alone(tmp_path):
    save_file(sample_tensors(), tmp_path / "any.safetensors")
    negate_fc1(tmp_path, tmp_path / "out.safetensors")
    assert load_file(tmp_path / "out.safetensors").keys() == sample_tensors().keys()
    refused(tmp_path, "name one of them: any.safetensors, out.safetensors")
