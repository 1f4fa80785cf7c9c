"""What the safetensors formats have in common: shards that can be written independently."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING

from pruner.formats.protocol import Replace

if TYPE_CHECKING:
    from pruner.formats.safetensors.file import SafetensorsFile

Destinations = dict["SafetensorsFile", Path]


class Sharded(ABC):
    shards: Sequence["SafetensorsFile"]

    @abstractmethod
    def copying(self, destination: Path) -> AbstractContextManager[Destinations]:
        """Write all of a copy but its shards, and yield where each of those belongs.

        An index is written last, once the block succeeds. Shards that are there already stay.
        """

    def write_copy(self, destination: Path, names: Collection[str], replace: Replace) -> None:
        with self.copying(destination) as destinations:
            for shard, path in destinations.items():
                shard.write_copy(path, names, replace)
