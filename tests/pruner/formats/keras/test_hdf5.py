import io
import struct

import h5py
import ml_dtypes
import numpy as np
import pytest

from pruner.errors import PrunerError
from pruner.formats.keras.hdf5 import Hdf5File
from tests.pruner.full_disk import disk_full_after

VALUES = np.arange(37 * 41, dtype="float32").reshape(37, 41)


def hdf5_bytes(values=VALUES, userblock_size=None, **options):
    stream = io.BytesIO()
    with h5py.File(stream, "w", userblock_size=userblock_size) as file:
        file.create_dataset("w", data=values, **options)
        file["other"] = [1, 2, 3]
        file["text"] = "unchanged"
    return stream.getvalue()


def rewritten(data, values, scratch):
    target = io.BytesIO()
    file = Hdf5File(io.BytesIO(data), "file")
    file.write_copy(io.BytesIO(data), target, ["w"], lambda _: values, scratch)
    return target


@pytest.mark.parametrize("dtype", ["float16", ">f4", "float64", ml_dtypes.bfloat16])
@pytest.mark.parametrize("options", [{}, {"userblock_size": 512}, {"compression": "gzip"}])
def test_every_storage_is_read_and_rewritten(options, dtype, tmp_path):
    values = VALUES.astype(dtype)
    data = hdf5_bytes(values, **options)
    file = Hdf5File(io.BytesIO(data), "file")
    np.testing.assert_array_equal(file.read("w"), values)
    np.testing.assert_array_equal(file.sample("w")[:64], np.arange(64))
    with h5py.File(rewritten(data, -file.read("w"), tmp_path)) as copy:
        np.testing.assert_array_equal(copy["w"][()].view(dtype), -values)
        assert (list(copy["other"]), copy["text"][()]) == ([1, 2, 3], b"unchanged")
    assert not any(tmp_path.iterdir())


def test_a_disk_that_fills_while_chunks_grow_is_an_os_error(tmp_path):
    data = hdf5_bytes(np.zeros((256, 256), "float32"), compression="gzip")
    noise = np.random.default_rng(0).random((256, 256), "float32")
    with disk_full_after(len(data) + 100), pytest.raises(OSError, match="too large"):
        rewritten(data, noise, tmp_path)


def link_to_file(file, other):
    file["group/w"] = h5py.ExternalLink(other, "w")


def link_to_name(file, other):
    file["w"] = h5py.SoftLink("/elsewhere")


def external_storage(file, other):
    file.create_dataset("w", (4, 4), "f4", external=[(other, 0, 64)])


def virtual_dataset(file, other):
    layout = h5py.VirtualLayout(VALUES.shape, "f4")
    layout[:] = h5py.VirtualSource(other, "w", VALUES.shape)
    file.create_virtual_dataset("w", layout)


def shape_without_values(file, other):
    file.create_dataset("w", (1 << 20, 1 << 20), "f4", chunks=(8, 8))[0, 0] = 1


def two_names_for_one_dataset(file, other):
    file["a"] = VALUES
    file["b"] = file["a"]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (link_to_file, "link to another file"),
        (link_to_name, "link to another name"),
        (external_storage, "data in another file"),
        (virtual_dataset, "data in another file"),
        (shape_without_values, "does not hold the values"),
        (two_names_for_one_dataset, "share their bytes"),
    ],
)
def test_data_that_is_not_in_its_place_is_refused(make, message, tmp_path):
    (tmp_path / "other.h5").write_bytes(hdf5_bytes())
    with h5py.File(tmp_path / "a.h5", "w") as file:
        make(file, str(tmp_path / "other.h5"))
    with (tmp_path / "a.h5").open("rb") as stream, pytest.raises(PrunerError, match=message):
        Hdf5File(stream, "file")


def test_a_lying_shape_is_refused():
    data = hdf5_bytes().replace(struct.pack("<QQ", 37, 41), struct.pack("<QQ", 38, 41))
    with pytest.raises(PrunerError, match=r"damaged|does not hold"):
        Hdf5File(io.BytesIO(data), "file")
