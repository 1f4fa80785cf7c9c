"""Safetensors shards and the `.safetensors.index.json` that lists them."""

import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from numpy.typing import NDArray
from pydantic import BaseModel, ValidationError

from pruner.errors import PrunerError
from pruner.formats.output import check_suffix
from pruner.formats.safetensors.file import SafetensorsFile
from pruner.formats.safetensors.sharded import Destinations, Sharded
from pruner.weights.name_roles import guess_tensors

INDEX_SUFFIX = ".safetensors.index.json"


class _Index(BaseModel):
    weight_map: dict[str, str]


def read_weight_map(index: Path) -> dict[str, str]:
    """Return the name of each tensor's shard, which is a file beside the index."""
    try:
        weight_map = _Index.model_validate(json.loads(index.read_bytes())).weight_map
    except ValidationError as error:
        raise PrunerError(f"{index} has no `weight_map` of tensor names to file names") from error
    except (ValueError, RecursionError) as error:
        raise PrunerError(f"{index} is not valid JSON: {error}") from error
    for shard in set(weight_map.values()):
        if shard in ("", ".", "..") or any(character in shard for character in "/\\\0"):
            raise PrunerError(f"{index} names the shard {shard!r}, which is outside its folder")
    return weight_map


class ShardedSafetensors(Sharded):
    def __init__(self, index: Path) -> None:
        self.index = index
        weight_map = read_weight_map(index)
        self.shards = [
            SafetensorsFile(index.parent / name) for name in sorted({*weight_map.values()})
        ]
        self.files = [index, *(shard.files[0] for shard in self.shards)]
        self._shard_of: dict[str, SafetensorsFile] = {}
        for shard in self.shards:
            for name in shard.header.arrays:
                if (first := self._shard_of.setdefault(name, shard)) is not shard:
                    raise PrunerError(f"{name!r} is in both {first.path} and {shard.path}")
        for name, file in weight_map.items():
            if name not in self._shard_of or self._shard_of[name].path.name != file:
                raise PrunerError(f"{index} places {name!r} in {file!r}, which does not hold it")
        self.tensors = guess_tensors(
            shard.header.arrays[name] for name, shard in self._shard_of.items()
        )

    def read(self, name: str) -> NDArray[Any]:
        return self._shard_of[name].read(name)

    @contextmanager
    def copying(self, destination: Path) -> Iterator[Destinations]:
        """Write an index with its shards beside it, or a folder that holds them."""
        if not destination.name.lower().endswith(INDEX_SUFFIX):
            check_suffix(destination.name, "")
            destination.mkdir(exist_ok=True)
            destination /= self.index.name
        new_names = self._shard_names(destination)
        yield {shard: destination.with_name(new_names[shard.path.name]) for shard in self.shards}
        if destination.name == self.index.name:
            shutil.copyfile(self.index, destination)
        else:
            index = json.loads(self.index.read_bytes())
            index["weight_map"] = {name: new_names[f] for name, f in index["weight_map"].items()}
            destination.write_text(json.dumps(index, indent=2) + "\n")

    def _shard_names(self, new_index: Path) -> dict[str, str]:
        """Shards follow a renamed index, so that a copy can share the original's folder."""
        old_names = [shard.path.name for shard in self.shards]
        if new_index.name == self.index.name:
            return {name: name for name in old_names}
        stem = new_index.name[: -len(INDEX_SUFFIX)]
        return {
            name: f"{stem}-{number:05}-of-{len(old_names):05}.safetensors"
            for number, name in enumerate(old_names, start=1)
        }

    def close(self) -> None:
        pass
