"""Keeps batches on disk, so that memory does not grow with the amount of data."""

import pickle
import tempfile
from collections.abc import Iterator
from typing import Any

from pruner.errors import PrunerError


class DiskList:
    """A list in an unnamed temporary file, which cannot outlive the process."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self._offsets = [0]

    def __len__(self) -> int:
        return len(self._offsets) - 1

    def __getitem__(self, index: int) -> Any:
        self._file.seek(self._offsets[range(len(self))[index]])
        return pickle.load(self._file)

    def __iter__(self) -> Iterator[Any]:
        return (self[index] for index in range(len(self)))

    def append(self, item: Any) -> None:
        try:
            self._file.seek(self._offsets[-1])
            pickle.dump(item, self._file, pickle.HIGHEST_PROTOCOL)
            self._file.flush()
        except OSError as error:
            raise PrunerError(
                f"samples and their activations cannot be kept in {tempfile.gettempdir()}: "
                f"{error.strerror}; use fewer samples, or set TMPDIR to a larger disk"
            ) from error
        self._offsets.append(self._file.tell())

    def close(self) -> None:
        # Closing the buffer would try again to write what did not fit.
        self._file.raw.close()
