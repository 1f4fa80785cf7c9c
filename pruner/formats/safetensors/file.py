"""A checkpoint that is one safetensors file."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from pruner.formats.safetensors.shard import Shard
from pruner.formats.safetensors.sharded import Destinations, Sharded
from pruner.formats.stamps import unchanged


class SafetensorsFile(Sharded):
    def __init__(self, path: Path) -> None:
        shard = Shard(path)
        super().__init__([shard], [path], path.parent)
        self.header = shard.header

    @contextmanager
    def copying(self, destination: Path) -> Iterator[Destinations]:
        with unchanged(self.stamps):
            yield {self.shards[0]: destination}
