import zipfile

import numpy as np
import pytest

from pruner.errors import PrunerError
from pruner.formats import open_checkpoint
from tests.pruner.formats.safetensors.samples import FLOATS

VALUES = np.arange(1.0, 13).reshape(3, 4)


def members(path):
    with zipfile.ZipFile(path) as archive:
        return {m.filename: (m.compress_type, archive.read(m)) for m in archive.infolist()}


def read_all(path):
    with open_checkpoint(path) as checkpoint:
        return {info.name: checkpoint.read(info.name) for info in checkpoint.tensors}


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
@pytest.mark.parametrize(
    "weight", [*map(VALUES.astype, FLOATS), VALUES.astype(">f4"), np.asfortranarray(VALUES)]
)
def test_a_copy_is_what_numpy_would_have_saved(tmp_path, save, weight):
    others = {"names": np.array(["a", "bc"]), "step": np.array(3), "rows": np.zeros(2, "i4,f8")}
    negated = weight.copy(order="K")
    negated[...] = -VALUES
    for name, values in (("in.npz", weight), ("expected.npz", negated)):
        save(tmp_path / name, **{"dense/kernel": values}, **others)
        with zipfile.ZipFile(tmp_path / name, "a") as archive:
            archive.writestr("notes.txt", "not an array")

    with open_checkpoint(tmp_path / "in.npz") as checkpoint:
        read = checkpoint.read("dense/kernel")
        assert checkpoint.tensors[0].dtype == weight.dtype.name
        checkpoint.write_copy(tmp_path / "out.npz", {"dense/kernel"}, lambda _: -read)
    np.testing.assert_array_equal(read, VALUES)
    assert (read.ctypes.data % 64, read.flags.c_contiguous, read.dtype.isnative) == (0, True, True)
    assert members(tmp_path / "out.npz") == members(tmp_path / "expected.npz")


def test_pickled_objects_are_refused(tmp_path):
    np.savez(tmp_path / "a.npz", w=VALUES, config={"units": 3})
    with pytest.raises(PrunerError, match=r"config\.npy.*pickle"):
        read_all(tmp_path / "a.npz")


@pytest.mark.parametrize("shape", [b"(9, 9)", b"(1, 4)", b"(3, 4 ", b"(-3,-4"])
def test_a_lying_header_is_refused(tmp_path, shape):
    np.save(tmp_path / "w.npy", VALUES)
    with zipfile.ZipFile(tmp_path / "a.npz", "w") as archive:
        archive.writestr("w.npy", (tmp_path / "w.npy").read_bytes().replace(b"(3, 4)", shape))
    with pytest.raises(PrunerError, match="damaged"):
        read_all(tmp_path / "a.npz")


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_no_damage_passes_for_other_values(tmp_path, save):
    path = tmp_path / "a.npz"
    save(path, w=VALUES)
    whole = path.read_bytes()
    for at in range(len(whole)):
        for damaged in (whole[:at], whole[:at] + bytes([whole[at] ^ 0x41]) + whole[at + 1 :]):
            path.write_bytes(damaged)
            try:
                read = read_all(path)
            except PrunerError:
                continue
            assert all(values.tobytes() == VALUES.tobytes() for values in read.values())


@pytest.mark.parametrize(
    "header",
    [
        b"{[]: 1}",
        b"\n  1\n 1",
        b"{'descr': (), 'fortran_order': False, 'shape': (4,)}",
        b"{'descr': '<f4', 'fortran_order': False, 'shape': (True, 4)}",
    ],
)
def test_a_header_that_trips_numpys_parser_is_called_damaged(tmp_path, header):
    with zipfile.ZipFile(tmp_path / "m.npz", "w") as archive:
        start = np.lib.format.magic(1, 0) + len(header).to_bytes(2, "little")
        archive.writestr("w.npy", start + header + bytes(16))
    with pytest.raises(PrunerError, match="damaged"), open_checkpoint(tmp_path / "m.npz"):
        pass
