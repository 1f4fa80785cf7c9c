"""The interface that every checkpoint format implements."""

from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any, Protocol

from numpy.typing import NDArray

from pruner.weights.tensors import TensorInfo

Replace = Callable[[str], NDArray[Any]]
"""Returns a tensor's new values, in its stored shape and type. It must be thread-safe."""


class Checkpoint(Protocol):
    """An opened checkpoint. Opening checks its structure and reads no weights."""

    @property
    def tensors(self) -> Sequence[TensorInfo]:
        """Every stored tensor. Their names are unique."""

    @property
    def files(self) -> Sequence[Path]:
        """The checkpoint's folder, if it is one, and its files. No output may replace them."""

    def read(self, name: str) -> NDArray[Any]:
        """Return one tensor's values, keeping no reference to them."""

    def write_copy(self, destination: Path, names: Collection[str], replace: Replace) -> None:
        """Write a copy in which each of `names` holds `replace(name)`, in bounded memory.

        `destination` has the output's final name and lies in an empty staging folder. A format
        of several files writes the others beside it; the caller then publishes them all. It
        fails if the weights have changed on disk since they were opened.
        """

    def close(self) -> None: ...
