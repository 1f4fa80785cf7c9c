"""Reads an HDF5 file, and writes copies of it in which some datasets have new values.

A file that refers to data outside itself is refused.
"""

import io
import itertools
import math
import shutil
import tempfile
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import h5py
import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from pruner.errors import PrunerError, refusing
from pruner.formats.protocol import Replace
from pruner.formats.stored_array import CHUNK_BYTES, StoredArray, read_bytes, read_chunks

_MAX_EXPANSION = 1100  # Just above the best that deflate can do.
_SAMPLE_RUNS, _RUN_LENGTH = 16, 64

# h5py maps the library's many complaints about a damaged file onto these.
_DAMAGE = (
    *(OSError, RuntimeError, LookupError, ValueError, TypeError),
    *(OverflowError, MemoryError, SystemError),
)


class Hdf5File:
    """The datasets and group attributes of the file in `stream`, which the caller closes."""

    def __init__(self, stream: IO[bytes], label: object) -> None:
        self._stream = stream
        self._label = label
        self._size = stream.seek(0, io.SEEK_END)
        self.arrays: dict[str, StoredArray] = {}
        self.attributes: dict[str, dict[str, Any]] = {}
        self._noncontiguous: set[str] = set()
        """The datasets that are not one run of bytes, as after `h5repack`."""
        with self._opened() as file:
            self.attributes[""] = dict(file.attrs)
            for key in self._keys(file):
                item = file[key]
                if isinstance(item, h5py.Group):
                    self.attributes[key] = dict(item.attrs)
                elif isinstance(item, h5py.Dataset):
                    self.arrays[key] = self._locate(key, item)
        for first, second in itertools.pairwise(self._in_file_order(self.arrays)):
            if first.offset + first.nbytes > second.offset:
                raise self._refusal(f"{first.name!r} and {second.name!r} share their bytes")

    def read(self, key: str) -> NDArray[Any]:
        array = self.arrays[key]
        if key in self._noncontiguous:
            with self._opened() as file:
                values = np.asarray(file[key][()])
            return values if values.dtype.hasobject else array.decode(values.ravel().view(np.uint8))
        self._stream.seek(array.offset)
        return array.decode(read_bytes(self._stream, array.nbytes))

    def sample(self, key: str) -> NDArray[np.float64]:
        """Read about a thousand values, from the same places in any two datasets of one size."""
        array = self.arrays[key]
        size = math.prod(array.shape)
        step = max(_RUN_LENGTH, size // _SAMPLE_RUNS)
        whole = self.read(key).ravel() if key in self._noncontiguous else None
        runs = []
        for start in range(0, size, step):
            length = min(_RUN_LENGTH, size - start)
            if whole is None:
                self._stream.seek(array.offset + start * array.dtype.itemsize)
                runs.append(
                    read_bytes(self._stream, length * array.dtype.itemsize).view(array.dtype)
                )
            else:
                runs.append(whole[start : start + length])
        return np.concatenate(runs).astype(np.float64)

    def write_copy(
        self,
        source: IO[bytes],
        target: IO[bytes],
        keys: Collection[str],
        replace: Replace,
        scratch: Path,
    ) -> None:
        """Stream this file from the start of `source` to `target`, with new values for `keys`."""
        if self._noncontiguous.intersection(keys):
            self._rewrite(source, target, keys, replace, scratch)
            return
        for array in self._in_file_order(keys):
            target.writelines(
                part.data for part in read_chunks(source, array.offset - source.tell())
            )
            target.write(array.encode(replace(array.name)).data)
            for _ in read_chunks(source, array.nbytes):
                pass  # Read, not skipped, so that a zip member's checksum is verified.
        shutil.copyfileobj(source, target, CHUNK_BYTES)

    def _rewrite(
        self,
        source: IO[bytes],
        target: IO[bytes],
        keys: Collection[str],
        replace: Replace,
        scratch: Path,
    ) -> None:
        """Let the library edit a temporary copy, since compressed data changes its length."""
        with tempfile.TemporaryFile(dir=scratch) as copy:
            shutil.copyfileobj(source, copy, CHUNK_BYTES)
            copy.flush()
            with _DeferredErrorFile(copy.fileno(), "r+", closefd=False) as guarded:
                with h5py.File(guarded, "r+") as file:
                    for key in keys:
                        array, dataset = self.arrays[key], file[key]
                        stored = array.encode(replace(key)).view(dataset.dtype)
                        dataset[...] = stored.reshape(array.shape)
                        guarded.check()
                guarded.check()
                guarded.seek(0)
                shutil.copyfileobj(guarded, target, CHUNK_BYTES)

    def _keys(self, file: h5py.File) -> list[str]:
        links: dict[str, Any] = {}
        file.visititems_links(links.__setitem__)
        for key, link in links.items():
            if not isinstance(link, h5py.HardLink):
                place = "file" if isinstance(link, h5py.ExternalLink) else "name"
                raise self._refusal(f"{key!r} is a link to another {place}")
        return list(links)

    def _locate(self, key: str, dataset: h5py.Dataset) -> StoredArray:
        if dataset.is_virtual or dataset.external:
            raise self._refusal(f"{key!r} keeps its data in another file")
        dtype = dataset.dtype
        if dtype == np.dtype("V2"):  # HDF5 has no bfloat16, so Keras stores two opaque bytes.
            dtype = np.dtype(ml_dtypes.bfloat16)
        offset = dataset.id.get_offset()
        array = StoredArray(key, tuple(dataset.shape), dtype, offset or 0)
        stored_bytes = dataset.id.get_storage_size()
        if offset is None or dtype.hasobject or not stored_bytes:
            self._noncontiguous.add(key)
            fits = array.nbytes <= _MAX_EXPANSION * min(stored_bytes, self._size)
        else:
            fits = array.nbytes == stored_bytes and offset + stored_bytes <= self._size
        if not fits:
            raise self._refusal(f"it does not hold the values that the shape of {key!r} promises")
        return array

    def _in_file_order(self, keys: Collection[str]) -> list[StoredArray]:
        arrays = (self.arrays[key] for key in keys if key not in self._noncontiguous)
        return sorted(arrays, key=lambda array: array.offset)

    def _refusal(self, reason: str) -> PrunerError:
        return PrunerError(f"{self._label} is refused: {reason}")

    @contextmanager
    def _opened(self) -> Iterator[h5py.File]:
        problem = f"{self._label} is truncated, damaged or not HDF5"
        with refusing(problem, *_DAMAGE), h5py.File(self._stream, "r") as file:
            yield file


class _DeferredErrorFile(io.FileIO):
    """A file that keeps write errors until `check` is called.

    After such an error, the HDF5 library cannot close the file, and crashes at exit.
    """

    _error: OSError | None = None

    def write(self, data: Any, /) -> int:
        remaining = memoryview(data)
        with self._deferring_errors():
            while remaining:
                remaining = remaining[super().write(remaining) :]
        return len(data)

    def truncate(self, size: int | None = None, /) -> int:
        with self._deferring_errors():
            super().truncate(size)
        return size or 0

    def check(self) -> None:
        if self._error:
            raise self._error

    @contextmanager
    def _deferring_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self._error = error
