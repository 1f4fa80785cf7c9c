"""A Hugging Face model folder: safetensors weights with their config and tokenizer files."""

from collections.abc import Collection, Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from pruner.errors import PrunerError
from pruner.formats.folders import copy_files, files_in, warn_of_left_out, without_exports
from pruner.formats.output import check_suffix
from pruner.formats.protocol import Replace
from pruner.formats.safetensors.config import CONFIG, update_json
from pruner.formats.safetensors.folder_contents import (
    adapters_among,
    find_weights,
    is_weights,
    other_copies,
)
from pruner.formats.safetensors.header import Renamed, Shapes
from pruner.formats.safetensors.index import INDEX_NAME, ShardedSafetensors, update_index
from pruner.formats.safetensors.sharded import Destinations, SafetensorsFile, Sharded


class ModelFolder(Sharded):
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        entry = find_weights(folder, self.config)
        if entry is None:
            parts = ", ".join(sorted({path.parent.name for path in folder.glob("*/*.safetensors")}))
            raise PrunerError(
                f"{folder} holds no safetensors weights of its own"
                + (f"; name one of its folders: {parts}" if parts else "")
            )
        sharded = INDEX_NAME.fullmatch(entry.name)
        self.weights = ShardedSafetensors(entry) if sharded else SafetensorsFile(entry)
        self.others = [path for path in files_in(folder) if path not in self.weights.files]
        copies = other_copies(folder, self.others, self.weights.files)
        self._copied = [path for path in without_exports(folder, self.others) if path not in copies]
        super().__init__(self.weights.shards, [folder, *self.weights.files, *self._copied], folder)

    def copying(self, destination: Path) -> AbstractContextManager[Destinations]:
        """Write a folder, or the weights alone if `destination` is named like them."""
        if is_weights(destination.name) and not destination.is_dir():
            return self.weights.copying(destination)
        return self._copying_folder(destination, [])

    def write_resized(
        self,
        destination: Path,
        shapes: Shapes,
        names: Collection[str],
        replace: Replace,
        config_changes: Mapping[str, Any],
        renamed: Renamed | None = None,
    ) -> None:
        """Write a copy of the folder in which each of `names` holds `replace(name)`.

        Those that are in `shapes` take that new shape. A dotted key of `config_changes`, such as
        "text_config.intermediate_size", reaches a nested config. `renamed` is applied last, so
        the other arguments use the original names.
        """
        if unfilled := shapes.keys() - set(names):
            raise ValueError(f"{min(unfilled)!r} has a new shape but no new values")
        adapters = adapters_among(self.folder, self._copied, renumbered=bool(renamed))
        with self._copying_folder(destination, adapters) as destinations:
            for shard, path in destinations.items():
                shard.write_copy(path, names, replace, shapes, renamed)
        if isinstance(self.weights, ShardedSafetensors):
            update_index(self._entry_in(destination), self.shards, shapes, renamed or {})
        if config_changes:
            update_json(destination / CONFIG, config_changes)

    def _copying_folder(
        self, destination: Path, adapters: Collection[Path]
    ) -> AbstractContextManager[Destinations]:
        """Copy the folder without `adapters` and without any other copy of the model."""
        check_suffix(destination.name, "")
        copied = [path for path in self._copied if path not in adapters]
        copy_files(copied, self.folder, destination, copies={*self.others} - {*self._copied})
        warn_of_left_out(self.folder, adapters, "adapters do not fit the smaller model")
        entry = self._entry_in(destination)
        entry.parent.mkdir(parents=True, exist_ok=True)
        return self.weights.copying(entry)

    def _entry_in(self, destination: Path) -> Path:
        return destination / self.weights.files[0].relative_to(self.folder)
