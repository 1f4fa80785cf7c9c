import json
import subprocess
import sys
import zipfile
import zlib
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

from pruner import load_packed, pack, unpack
from pruner.errors import PrunerError
from tests.pruner.formats.safetensors.samples import (
    FLOATS,
    as_bits,
    files_in,
    sample_tensors,
    save_shards,
)

VERSION_1 = Path(__file__).with_name("version-1.safetensors")


def block_sparse(shape, block, dtype, sparsity=0.8):
    random = np.random.default_rng(0)
    kept = random.random((shape[0] // block[0], shape[1] // block[1])) >= sparsity
    return np.where(np.kron(kept, np.ones(block)), random.normal(size=shape), 0).astype(dtype)


def awkward_tensors(dtype):
    weight = block_sparse((64, 48), (4, 4), dtype)[:62, :45].copy()
    bits = weight.view(f"u{weight.itemsize}")
    weight[8, :3] = -0.0, np.inf, np.nan
    bits[20, :2] = np.iinfo(bits.dtype).max - 1, 1  # A NaN with a payload, and a denormal.
    return sample_tensors(dtype) | {"w": weight, "zero": np.zeros((40, 40), dtype)}


def version_1_tensors():
    weight = np.arange(1, 18 * 22 + 1, dtype=np.float32).reshape(18, 22)
    rows, columns = np.indices(weight.shape)
    weight[(rows // 4 + columns // 2) % 3 > 0] = 0
    return {"fc.weight": weight, "fc.bias": np.array([-0.0, 1.5], ml_dtypes.bfloat16)}


@pytest.fixture
def packed(tmp_path):
    path = tmp_path / "packed.safetensors"
    path.write_bytes(VERSION_1.read_bytes())
    return path


def metadata_of(path):
    with safe_open(path, "numpy") as file:
        return file.metadata()


@pytest.mark.parametrize("dtype", FLOATS)
def test_safetensors_comes_back_byte_for_byte(tmp_path, dtype):
    tensors, source = awkward_tensors(dtype), tmp_path / "in.safetensors"
    save_file(tensors, source, metadata={"format": "pt", "note": "ünïcode"})
    sizes = pack(source, tmp_path / "packed")
    unpack(tmp_path / "packed", tmp_path / "out.safetensors")
    assert sizes == (source.stat().st_size, (tmp_path / "packed").stat().st_size)
    assert sizes.packed < sizes.original
    assert (tmp_path / "out.safetensors").read_bytes() == source.read_bytes()
    assert as_bits(load_packed(tmp_path / "packed")) == as_bits(tensors)


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_npz_members_come_back_byte_for_byte(tmp_path, save):
    tensors = awkward_tensors(ml_dtypes.bfloat16)
    weight = awkward_tensors(np.float32)["w"]
    tensors |= {"fortran": weight.T, "text": np.array(["a", "bcd"]), "wide": np.zeros(50, complex)}
    save(tmp_path / "in.npz", **tensors, swapped=weight.astype(">f4"))
    pack(tmp_path / "in.npz", tmp_path / "packed")
    unpack(tmp_path / "packed", tmp_path / "out.npz")
    contents = []
    for name in ("in.npz", "out.npz"):
        with zipfile.ZipFile(tmp_path / name) as archive:
            contents.append(
                [(m.filename, m.compress_type, archive.read(m)) for m in archive.filelist]
            )
    assert contents[0] == contents[1]
    assert as_bits(load_packed(tmp_path / "packed")) == as_bits(tensors | {"swapped": weight})


def test_a_model_folder_comes_back_whole(tmp_path):
    tensors = awkward_tensors(np.float16)
    source = save_shards(tmp_path / "in", tensors).parent
    (source / "1_Pooling").mkdir()
    (source / "1_Pooling/config.json").write_text("{}")
    (source / "empty.txt").touch()
    pack(source, tmp_path / "packed")
    with pytest.raises(PrunerError, match="is a folder"):
        unpack(tmp_path / "packed", tmp_path / "out.safetensors")
    unpack(tmp_path / "packed", tmp_path / "out")
    assert files_in(tmp_path / "out") == files_in(source)
    assert as_bits(load_packed(tmp_path / "packed")) == as_bits(tensors)


@pytest.mark.parametrize("block", [(4, 1), (1, 4), (2, 2), (4, 4), (16, 16)])
@pytest.mark.parametrize("sparsity", [0.01, 0.5, 0.9])
def test_size_is_within_two_points_of_the_kept_share(tmp_path, block, sparsity):
    weight = block_sparse((256, 256), block, np.float16, sparsity)
    save_file({"w": weight}, tmp_path / "in.safetensors")
    sizes = pack(tmp_path / "in.safetensors", tmp_path / "packed")
    assert sizes.packed <= (np.mean(weight != 0) + 0.02) * weight.nbytes


def test_a_version_1_file_still_loads(tmp_path):
    assert as_bits(load_packed(VERSION_1)) == as_bits(version_1_tensors())
    unpack(VERSION_1, tmp_path / "out.safetensors")
    assert as_bits(load_file(tmp_path / "out.safetensors")) == as_bits(version_1_tensors())
    assert metadata_of(tmp_path / "out.safetensors") == {"format": "pt"}


@pytest.mark.slow
def test_no_damaged_byte_passes_for_other_values(packed):
    whole = packed.read_bytes()
    for at in range(len(whole)):
        packed.write_bytes(whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :])
        try:
            loaded = load_packed(packed)
        except PrunerError:
            continue
        assert as_bits(loaded) == as_bits(version_1_tensors())


@pytest.mark.parametrize("damage", [lambda data: data[:-1], lambda data: data[:-1] + b"!"])
def test_a_damaged_file_leaves_no_output(packed, damage):
    packed.write_bytes(damage(packed.read_bytes()))
    with pytest.raises(PrunerError, match="damaged"):
        unpack(packed, packed.with_name("out"))
    assert list(packed.parent.iterdir()) == [packed]


def test_a_newer_version_is_refused(packed):
    save_file(load_file(packed), packed, metadata_of(packed) | {"pruner.packed": "2"})
    with pytest.raises(PrunerError, match="version '2'"):
        load_packed(packed)


@pytest.mark.parametrize("path", ["../escaped", "{root}/escaped"])
def test_a_member_cannot_leave_the_folder(packed, path):
    metadata = metadata_of(packed)
    manifest = json.loads(metadata["manifest"]) | {"container": "folder"}
    manifest["members"][0]["path"] = path.format(root=packed.parent)
    text = json.dumps(manifest)
    metadata |= {"manifest": text, "crc32": f"{zlib.crc32(text.encode()):08x}"}
    save_file(load_file(packed), packed, metadata)
    with pytest.raises(PrunerError, match="outside the folder"):
        unpack(packed, packed.with_name("out"))


def test_packed_and_plain_files_are_not_confused(packed, tmp_path):
    with pytest.raises(PrunerError, match="pruner unpack"):
        pack(packed, tmp_path / "twice")
    unpack(packed, tmp_path / "plain.safetensors")
    with pytest.raises(PrunerError, match="not a packed file"):
        load_packed(tmp_path / "plain.safetensors")


def test_inputs_are_never_replaced(packed, tmp_path):
    plain = tmp_path / "plain.safetensors"
    unpack(packed, plain)
    for function, path in ((pack, plain), (unpack, packed)):
        with pytest.raises(PrunerError, match="would replace the input"):
            function(path, path, force=True)


@pytest.mark.slow
def test_tensorflow_is_not_imported():
    script = "import sys; from pruner import pack, unpack; assert 'tensorflow' not in sys.modules"
    subprocess.run([sys.executable, "-c", script], check=True)
