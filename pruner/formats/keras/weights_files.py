"""Keras weights in HDF5: `.weights.h5`, its shards with their `.weights.json`, and legacy `.h5`."""

import json
import re
import shutil
from collections import defaultdict
from collections.abc import Collection, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from numpy.typing import NDArray
from pydantic import BaseModel, ValidationError

from pruner.errors import PrunerError
from pruner.formats.folders import is_plain_name
from pruner.formats.keras.config import SavedLayer, parse_config, uses_ema
from pruner.formats.keras.copies import find_averages_and_copies
from pruner.formats.keras.hdf5 import Hdf5File
from pruner.formats.keras.names import describe_legacy, describe_numbered, is_legacy
from pruner.formats.output import check_suffix
from pruner.formats.protocol import Replace
from pruner.formats.stamps import take_stamps, unchanged
from pruner.weights.keras_roles import with_unique_names
from pruner.weights.name_roles import guess_tensor
from pruner.weights.tensors import TensorInfo

WEIGHTS_SUFFIX = ".weights.h5"
INDEX_SUFFIX = ".weights.json"


class KerasWeights:
    """The tensors of one model in one or more HDF5 parts, named as its weights are in memory."""

    def __init__(self, paths: Sequence[Path], config: dict[str, Any], label: Path) -> None:
        self.files, self._config = list(paths), config
        self._stamps = take_stamps(paths)
        with ExitStack() as stack:
            self._parts = {path: self._open_part(path, stack) for path in paths}
            self._part_of: dict[str, Hdf5File] = {}
            for part in self._parts.values():
                for key in part.arrays:
                    if self._part_of.setdefault(key, part) is not part:
                        raise PrunerError(f"{label} holds {key!r} in two shards")
            described = with_unique_names(_describe(self._parts.values(), self._config, label))
            weight_of = find_averages_and_copies(
                described, lambda key: self._part_of[key].sample(key), uses_ema(self._config)
            )
            self._open_files = stack.pop_all()
        for key, weight in weight_of.items():
            described[key] = replace(described[key], follows=described[weight].name)
        self.tensors = list(described.values())
        self._keys = {info.name: key for key, info in described.items()}

    def read(self, name: str) -> NDArray[Any]:
        key = self._keys[name]
        return self._part_of[key].read(key)

    def close(self) -> None:
        self._open_files.close()

    def _open_part(self, path: Path, stack: ExitStack) -> Hdf5File:
        return Hdf5File(stack.enter_context(path.open("rb")), path)

    def _by_key(
        self, part: Hdf5File, names: Collection[str], replace: Replace
    ) -> tuple[Collection[str], Replace]:
        """Return the keys of those `names` that lie in `part`, and a `replace` that takes keys."""
        name_of = {self._keys[name]: name for name in names if self._keys[name] in part.arrays}
        return name_of, lambda key: replace(name_of[key])

    def _write(self, path: Path, copy: Path, names: Collection[str], replace: Replace) -> None:
        part = self._parts[path]
        with unchanged(self._stamps), path.open("rb") as source, copy.open("wb") as target:
            part.write_copy(source, target, *self._by_key(part, names, replace), copy.parent)


class KerasHdf5(KerasWeights):
    """One `.weights.h5` or legacy `.h5` file. Its content shows which kind it is."""

    def __init__(self, path: Path, config: dict[str, Any] | None = None) -> None:
        shard = re.fullmatch(r"(.*)_\d{5}\.weights\.h5", path.name)
        if shard and (index := path.with_name(shard[1] + INDEX_SUFFIX)).exists():
            raise PrunerError(f"{path} is one shard of several; give {index} instead")
        super().__init__([path], config or {}, path)
        self._path = path

    def write_copy(self, destination: Path, names: Collection[str], replace: Replace) -> None:
        is_weights_file = self._path.name.endswith(WEIGHTS_SUFFIX)
        if destination.name.endswith(WEIGHTS_SUFFIX) != is_weights_file:
            raise PrunerError(
                f"Keras picks its loader by name, so like {self._path.name} the output's name "
                f"must {'' if is_weights_file else 'not '}end in {WEIGHTS_SUFFIX}"
            )
        self._write(self._path, destination, names, replace)


class _KerasShardIndex(BaseModel):
    weight_map: dict[str, str | list[str]]


class ShardedKerasHdf5(KerasWeights):
    def __init__(self, index: Path, config: dict[str, Any] | None = None) -> None:
        self._index = index
        self._content = parse_config(index.read_bytes(), index)
        listed = self._listed_shards()
        super().__init__([index.with_name(s) for s in sorted(listed)], config or {}, index)
        self.files.insert(0, index)
        for path, part in self._parts.items():
            held = {f"/{key}".rpartition("/")[0] for key in part.arrays}
            if missing := listed[path.name] - held:
                self.close()
                raise PrunerError(f"{index} places {min(missing)!r} in {path.name}, which lacks it")

    def _listed_shards(self) -> dict[str, set[str]]:
        """Return the name of each shard, with the HDF5 groups that the index places in it."""
        try:
            weight_map = _KerasShardIndex.model_validate(self._content).weight_map
        except ValidationError as error:
            raise PrunerError(f"{self._index} has no `weight_map` of groups to shards") from error
        listed = defaultdict(set)
        for group, shards in weight_map.items():
            for shard in [shards] if isinstance(shards, str) else shards:
                if not is_plain_name(shard):
                    raise PrunerError(
                        f"{self._index} names the shard {shard!r}, which is outside its folder"
                    )
                listed[shard].add(group)
        return listed

    def write_copy(self, destination: Path, names: Collection[str], replace: Replace) -> None:
        """Write an index with its shards beside it, or a folder that holds them."""
        if destination.is_dir() or not destination.name.endswith(INDEX_SUFFIX):
            if destination.suffix == ".json":
                raise PrunerError(f"for Keras to load it, the output must end in {INDEX_SUFFIX}")
            check_suffix(destination.name, "")
            destination.mkdir(exist_ok=True)
            destination /= self._index.name
        # Keras finds the first shard from the index's name, so the shards follow that name.
        stem = destination.stem.replace(".weights", "")
        renamed = {p.name: f"{stem}_{n:05}{WEIGHTS_SUFFIX}" for n, p in enumerate(self._parts)}
        for path in self._parts:
            self._write(path, destination.with_name(renamed[path.name]), names, replace)
        if all(old == new for old, new in renamed.items()):
            shutil.copyfile(self._index, destination)
            return
        weight_map = {
            group: renamed[shards] if isinstance(shards, str) else [renamed[s] for s in shards]
            for group, shards in self._content["weight_map"].items()
        }
        destination.write_text(json.dumps({**self._content, "weight_map": weight_map}, indent=4))


def _describe(
    parts: Collection[Hdf5File], config: dict[str, Any], label: object
) -> dict[str, TensorInfo]:
    arrays = {key: array for part in parts for key, array in part.arrays.items()}
    attributes: dict[str, dict[str, Any]] = defaultdict(dict)
    for part in parts:  # A layer can span shards, of which one has its name.
        for key, values in part.attributes.items():
            attributes[key] |= values
    if is_legacy(attributes):
        described = describe_legacy(arrays, attributes, label)
    else:
        described = describe_numbered(arrays, attributes, SavedLayer.of(config))
    for key, array in arrays.items():
        if key not in described:
            described[key] = replace(guess_tensor(key, array.shape, array.dtype.name), role="other")
    return described
