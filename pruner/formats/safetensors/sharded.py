"""A safetensors checkpoint of one or more shards, which can be written independently."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from pruner.errors import PrunerError
from pruner.formats.protocol import Replace
from pruner.formats.safetensors.config import read_config
from pruner.formats.safetensors.shard import Shard
from pruner.formats.stamps import unchanged
from pruner.weights.name_roles import guess_tensors
from pruner.weights.tensors import TensorInfo

Destinations = dict[Shard, Path]


class Sharded(ABC):
    def __init__(self, shards: Sequence[Shard], files: Sequence[Path], folder: Path) -> None:
        self.shards, self.files, self.folder = shards, files, folder
        self.stamps = {path: stamp for shard in shards for path, stamp in shard.stamps.items()}
        self.shard_of: dict[str, Shard] = {}
        for shard in shards:
            for name in shard.header.arrays:
                if (first := self.shard_of.setdefault(name, shard)) is not shard:
                    raise PrunerError(f"{name!r} is in both {first.path} and {shard.path}")

    @cached_property
    def config(self) -> dict[str, Any]:
        """The `config.json` beside the weights, which is empty if there is none."""
        return read_config(self.folder)

    @cached_property
    def tensors(self) -> Sequence[TensorInfo]:
        arrays = (shard.header.arrays[name] for name, shard in self.shard_of.items())
        return guess_tensors(arrays, self.config)

    def read(self, name: str) -> NDArray[Any]:
        return self.shard_of[name].read(name)

    @abstractmethod
    def copying(self, destination: Path) -> AbstractContextManager[Destinations]:
        """Copy every file except the shards, and yield the path to write each shard to.

        An index is written last, once the block succeeds. Shards that are there already stay.
        The block fails if a shard of the input has changed since it was opened.
        """

    def write_copy(self, destination: Path, names: Collection[str], replace: Replace) -> None:
        with self.copying(destination) as destinations:
            for shard, path in destinations.items():
                shard.write_copy(path, names, replace)

    def close(self) -> None:  # noqa: B027 - shards hold no open file.
        pass


class SafetensorsFile(Sharded):
    def __init__(self, path: Path) -> None:
        super().__init__([Shard(path)], [path], path.parent)

    @contextmanager
    def copying(self, destination: Path) -> Iterator[Destinations]:
        with unchanged(self.stamps):
            yield {self.shards[0]: destination}
