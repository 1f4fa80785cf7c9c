"""Reads the arrays of an .npz file a few samples at a time."""

import math
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any
from zipfile import BadZipFile, ZipFile

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from pruner.data.arrays import array_samples
from pruner.data.batches import Batch
from pruner.data.request import ReadRequest
from pruner.data.samples import Samples
from pruner.data.structure import dict_to_batch, group_ids, label_and_group_keys
from pruner.errors import PrunerError


def read_npz(path: Path, request: ReadRequest) -> Samples:
    with path.open("rb") as file, _refusing_damage(request), ZipFile(file) as archive:
        return archive_samples(archive, request)


def archive_samples(archive: ZipFile, request: ReadRequest) -> Samples:
    with _refusing_damage(request), ExitStack() as stack:
        arrays = {
            member.removesuffix(".npy"): _array(stack.enter_context(archive.open(member)))
            for member in archive.namelist()
        }
        if request.input_names:
            return array_samples(dict_to_batch(arrays, request), request)
        found = label_and_group_keys(arrays, request)
        labels = arrays.pop(found["label"]) if "label" in found else None
        # Unless `columns` names it, an array called "group" may be one of the inputs.
        groups = arrays.pop(found["group"]) if "group" in request.columns else None
        inputs = next(iter(arrays.values())) if len(arrays) == 1 else arrays
        return array_samples(Batch(inputs, labels, group_ids(groups, inputs, request)), request)


@contextmanager
def _refusing_damage(request: ReadRequest) -> Iterator[None]:
    try:
        yield
    except PrunerError:
        raise
    except (ValueError, EOFError, BadZipFile, zlib.error) as error:
        raise request.error(
            f"is no .npz file of arrays: {error}; write it with np.savez"
        ) from error


def _array(file: IO[bytes]) -> Any:
    if npy.read_magic(file) == (1, 0):
        shape, is_transposed, dtype = npy.read_array_header_1_0(file)
        if shape and not (is_transposed or dtype.hasobject):
            return _StoredRows(file, shape, dtype)
    file.seek(0)
    return npy.read_array(file, allow_pickle=False)


class _StoredRows:
    """An array in an open file. Slicing it reads only those rows."""

    def __init__(self, file: IO[bytes], shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
        self.shape, self.dtype = shape, dtype
        self._file, self._start = file, file.tell()
        self._row_bytes = math.prod(shape[1:]) * dtype.itemsize

    def __getitem__(self, rows: slice) -> NDArray[Any]:
        start, stop, _ = rows.indices(self.shape[0])
        self._file.seek(self._start + start * self._row_bytes)
        stored = bytearray(self._file.read((stop - start) * self._row_bytes))
        return np.frombuffer(stored, self.dtype).reshape(stop - start, *self.shape[1:])
