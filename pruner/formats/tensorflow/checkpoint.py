"""TensorFlow checkpoints, given as a prefix or a folder, and SavedModels."""

import re
import shutil
from collections.abc import Collection
from pathlib import Path, PureWindowsPath
from typing import Any

from google.protobuf import text_format
from numpy.typing import NDArray

from pruner._internals import checkpoint_state, saved_model_fingerprint
from pruner.errors import PrunerError
from pruner.formats.folders import copy_folder
from pruner.formats.output import check_suffix
from pruner.formats.protocol import Replace
from pruner.formats.tensorflow.bundle import Bundle
from pruner.formats.tensorflow.names import describe_bundle

STATE_FILE, FINGERPRINT = "checkpoint", "fingerprint.pb"

_PART_SUFFIX = re.compile(r"\.(index|meta|data-\d+-of-\d+)$")


class _Variables:
    def __init__(self, prefix: Path) -> None:
        self._bundle = Bundle(prefix)
        described = describe_bundle(self._bundle)
        self._keys = {info.name: key for key, info in described.items()}
        self.tensors = list(described.values())
        self.files = list(self._bundle.files)

    def read(self, name: str) -> NDArray[Any]:
        return self._bundle.read(self._keys[name])

    def close(self) -> None:
        pass

    def _write_bundle(self, prefix: Path, names: Collection[str], replace: Replace) -> None:
        name_of = {self._keys[name]: name for name in names}
        self._bundle.write_copy(prefix, name_of, lambda key: replace(name_of[key]))


class CheckpointPrefix(_Variables):
    """A checkpoint given by its prefix or by one of its files."""

    def __init__(self, path: Path) -> None:
        self._prefix = _prefix_of(path)
        super().__init__(self._prefix)
        self._meta_graph = Path(f"{self._prefix}.meta")
        self._state = path.with_name(STATE_FILE)
        self.files += filter(Path.is_file, (self._meta_graph, self._state))

    def write_copy(self, destination: Path, names: Collection[str], replace: Replace) -> None:
        prefix = _prefix_of(destination)
        check_suffix(prefix.name, "")
        self._write_bundle(prefix, names, replace)
        if self._meta_graph.is_file():
            shutil.copyfile(self._meta_graph, f"{prefix}.meta")
        if self._state.is_file():
            # The original may hold absolute paths, which would lead back to the dense weights.
            state = checkpoint_state(
                model_checkpoint_path=prefix.name, all_model_checkpoint_paths=[prefix.name]
            )
            prefix.with_name(STATE_FILE).write_bytes(text_format.MessageToString(state).encode())


class CheckpointFolder(CheckpointPrefix):
    """The latest checkpoint of a folder, with the configs and vocabularies beside it."""

    def __init__(self, folder: Path) -> None:
        super().__init__(_latest_prefix(folder))
        self._folder = folder
        self.files.append(folder)

    def write_copy(self, destination: Path, names: Collection[str], replace: Replace) -> None:
        check_suffix(destination.name, "")
        left_out = [p for p in self._folder.iterdir() if p.is_dir() or _PART_SUFFIX.search(p.name)]
        copy_folder(self._folder, destination, leaving_out=left_out)
        super().write_copy(destination / self._prefix.name, names, replace)


class SavedModel(_Variables):
    def __init__(self, path: Path) -> None:
        self._folder = path if path.is_dir() else path.parent
        if not (self._folder / "variables/variables.index").is_file():
            raise PrunerError(
                f"{self._folder} has no variables/variables.index; "
                "weights that are frozen into the graph cannot be pruned"
            )
        super().__init__(self._folder / "variables/variables")
        self.files.append(self._folder)

    def write_copy(self, destination: Path, names: Collection[str], replace: Replace) -> None:
        check_suffix(destination.name, "")
        fingerprint = self._folder / FINGERPRINT
        copy_folder(self._folder, destination, leaving_out=[*self._bundle.files, fingerprint])
        self._write_bundle(destination / "variables/variables", names, replace)
        if fingerprint.exists():
            try:
                (destination / FINGERPRINT).write_bytes(saved_model_fingerprint(str(destination)))
            except ValueError as error:
                raise PrunerError(f"the graph of {self._folder} is damaged: {error}") from error


def _prefix_of(path: Path) -> Path:
    return path.with_name(_PART_SUFFIX.sub("", path.name))


def _latest_prefix(folder: Path) -> Path:
    if (folder / STATE_FILE).is_file():
        try:
            state = text_format.Parse((folder / STATE_FILE).read_bytes(), checkpoint_state())
        except (text_format.ParseError, UnicodeError) as error:
            raise PrunerError(f"{folder / STATE_FILE} is damaged: {error}") from error
        # Only the name counts: in a folder that was copied, a full path leads to the original.
        name = PureWindowsPath(state.model_checkpoint_path).name
        if not (folder / f"{name}.index").is_file():
            raise PrunerError(f"{folder / STATE_FILE} names {name!r}, which is not in its folder")
        return folder / name
    prefixes = sorted(path.stem for path in folder.glob("*.index"))
    if len(prefixes) > 1:
        raise PrunerError(f"{folder} holds several checkpoints; name one: {', '.join(prefixes)}")
    return folder / prefixes[0]
