"""Safetensors shards and the `.safetensors.index.json` that lists them."""

import json
import math
import re
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from pydantic import BaseModel, ValidationError

from pruner.errors import PrunerError
from pruner.formats.damage import parse_json
from pruner.formats.folders import is_plain_name
from pruner.formats.output import check_suffix
from pruner.formats.safetensors.config import update_json
from pruner.formats.safetensors.header import Renamed, Shapes, with_new_names
from pruner.formats.safetensors.shard import Shard
from pruner.formats.safetensors.sharded import Destinations, Sharded
from pruner.formats.stamps import unchanged

# A variant's name stands before or after `index`, as in `model.safetensors.index.fp16.json`.
INDEX_NAME = re.compile(
    r"(?P<stem>.+)\.safetensors(?P<variant>\.[\w-]+)?\.index(?P<late_variant>\.[\w-]+)?\.json",
    re.IGNORECASE,
)


class _Index(BaseModel):
    weight_map: dict[str, str]


def read_weight_map(index: Path) -> dict[str, str]:
    """Return the name of each tensor's shard, which is a file beside the index."""
    try:
        weight_map = _Index.model_validate(parse_json(index.read_bytes(), index)).weight_map
    except ValidationError as error:
        raise PrunerError(f"{index} has no `weight_map` of tensor names to file names") from error
    for shard in set(weight_map.values()):
        if not is_plain_name(shard):
            raise PrunerError(f"{index} names the shard {shard!r}, which is outside its folder")
    return weight_map


def update_index(index: Path, shards: Iterable[Shard], shapes: Shapes, renamed: Renamed) -> None:
    """Correct a copied index, for tensors of `shards` that now have other shapes or names."""
    shapes = {**shapes, **{name: (0,) for name, new in renamed.items() if new is None}}
    growth = {"total_size": 0, "total_parameters": 0}
    for shard in shards:
        for name in shard.header.arrays.keys() & shapes.keys():
            array = shard.header.arrays[name]
            elements = int(math.prod(shapes[name])) - math.prod(array.shape)
            growth["total_parameters"] += elements
            growth["total_size"] += elements * array.dtype.itemsize
    totals = json.loads(index.read_bytes()).get("metadata") or {}
    changes = {f"metadata.{k}": int(totals[k]) + growth[k] for k in growth.keys() & totals.keys()}
    before = read_weight_map(index)
    weight_map = with_new_names(before, renamed)
    update_json(index, {**changes, "weight_map": weight_map})
    for emptied in set(before.values()) - set(weight_map.values()):
        index.with_name(emptied).unlink()


class ShardedSafetensors(Sharded):
    def __init__(self, index: Path) -> None:
        self.index = index
        weight_map = read_weight_map(index)
        paths = [index.with_name(name) for name in sorted({*weight_map.values()})]
        super().__init__([Shard(path) for path in paths], [index, *paths], index.parent)
        for name, file in weight_map.items():
            if name not in self.shard_of or self.shard_of[name].path.name != file:
                raise PrunerError(f"{index} places {name!r} in {file!r}, which does not hold it")

    @contextmanager
    def copying(self, destination: Path) -> Iterator[Destinations]:
        """Write an index with its shards beside it, or a folder that holds them."""
        if destination.is_dir() or not INDEX_NAME.fullmatch(destination.name):
            check_suffix(destination.name, "")
            destination.mkdir(exist_ok=True)
            destination /= self.index.name
        new_names = self._shard_names(destination)
        with unchanged(self.stamps):
            yield {s: destination.with_name(new_names[s.path.name]) for s in self.shards}
        if destination.name == self.index.name:
            shutil.copyfile(self.index, destination)
        else:
            index = json.loads(self.index.read_bytes())
            index["weight_map"] = {name: new_names[f] for name, f in index["weight_map"].items()}
            destination.write_text(json.dumps(index, indent=2) + "\n")

    def _shard_names(self, new_index: Path) -> dict[str, str]:
        """Name the shards after a renamed index, so that a copy can share the original's folder."""
        old_names = [shard.path.name for shard in self.shards]
        if new_index.name == self.index.name:
            return {name: name for name in old_names}
        stem = INDEX_NAME.sub(r"\g<stem>\g<variant>\g<late_variant>", new_index.name)
        return {
            name: f"{stem}-{number:05}-of-{len(old_names):05}.safetensors"
            for number, name in enumerate(old_names, start=1)
        }
