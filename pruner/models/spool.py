"""Keeps batches on disk, so that memory does not grow with the amount of data."""

import pickle
import tempfile
from collections.abc import Iterator
from typing import Any

from pruner.errors import PrunerError


class Spool:
    """A list to fill and then read. Its file has no name, so it cannot outlive the process."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self._length = 0

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Any]:
        self._file.seek(0)
        return (pickle.load(self._file) for _ in range(self._length))

    def append(self, item: Any) -> None:
        try:
            pickle.dump(item, self._file, pickle.HIGHEST_PROTOCOL)
            self._file.flush()
        except OSError as error:
            raise PrunerError(
                f"calibration cannot keep its activations in {tempfile.gettempdir()}: "
                f"{error.strerror}; use fewer samples, or set TMPDIR to a larger disk"
            ) from error
        self._length += 1

    def close(self) -> None:
        # Closing the buffer would try again to write what did not fit.
        self._file.raw.close()
