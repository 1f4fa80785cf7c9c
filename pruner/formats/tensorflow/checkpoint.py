"""TensorFlow checkpoints, given as a prefix or a folder, and SavedModels."""

import shutil
from collections.abc import Collection
from pathlib import Path, PureWindowsPath
from typing import Any

from google.protobuf import text_format
from numpy.typing import NDArray

from pruner._internals import checkpoint_state, saved_model_fingerprint
from pruner.errors import PrunerError, refusing
from pruner.formats.folders import copy_files, files_in
from pruner.formats.output import check_suffix
from pruner.formats.protocol import Replace
from pruner.formats.tensorflow.bundle import Bundle
from pruner.formats.tensorflow.names import describe_bundle
from pruner.formats.tensorflow.prefixes import PART_SUFFIX, prefix_of

STATE_FILE, FINGERPRINT = "checkpoint", "fingerprint.pb"


class _Variables:
    def __init__(self, prefix: str) -> None:
        self._bundle = Bundle(prefix)
        described = describe_bundle(self._bundle)
        self._keys = {info.name: key for key, info in described.items()}
        self.tensors = list(described.values())
        self.files = list(self._bundle.files)

    def read(self, name: str) -> NDArray[Any]:
        return self._bundle.read(self._keys[name])

    def close(self) -> None:
        pass

    def _write_bundle(self, prefix: str, names: Collection[str], replace: Replace) -> None:
        name_of = {self._keys[name]: name for name in names}
        self._bundle.write_copy(prefix, name_of, lambda key: replace(name_of[key]))


class CheckpointPrefix(_Variables):
    """A checkpoint given by its prefix or by one of its files."""

    def __init__(self, path: Path) -> None:
        prefix = prefix_of(path)
        super().__init__(prefix)
        self._index = Path(f"{prefix}.index")
        self._meta_graph = Path(f"{prefix}.meta")
        self._state = self._index.with_name(STATE_FILE)
        self.files += filter(Path.is_file, (self._meta_graph, self._state))

    def write_copy(self, destination: Path, names: Collection[str], replace: Replace) -> None:
        """Write the files of a new prefix, or fill `destination` if it is a folder."""
        if destination.is_dir():
            destination /= self._index.name
        else:
            check_suffix(prefix_of(destination), "")
        prefix = prefix_of(destination)
        self._write_bundle(prefix, names, replace)
        if self._meta_graph.is_file():
            shutil.copyfile(self._meta_graph, f"{prefix}.meta")
        if self._state.is_file():
            # The original may hold absolute paths, which would lead back to the dense weights.
            name = PART_SUFFIX.sub("", destination.name) or "./"
            state = checkpoint_state(model_checkpoint_path=name, all_model_checkpoint_paths=[name])
            text = text_format.MessageToString(state)
            destination.with_name(STATE_FILE).write_bytes(text.encode())


class CheckpointFolder(CheckpointPrefix):
    """The latest checkpoint of a folder, with the configs and vocabularies beside it."""

    def __init__(self, folder: Path) -> None:
        super().__init__(_latest_index(folder))
        self._folder = folder
        paths = sorted(folder.iterdir())
        self._copied = [p for p in paths if p.is_file() and not PART_SUFFIX.search(p.name)]
        self.files += [folder, *self._copied]

    def write_copy(self, destination: Path, names: Collection[str], replace: Replace) -> None:
        check_suffix(destination.name, "")
        copy_files(self._copied, self._folder, destination)
        super().write_copy(destination, names, replace)


class SavedModelFolder(_Variables):
    """The variables of a SavedModel. A copy gets all its other files, and a new fingerprint."""

    def __init__(self, path: Path) -> None:
        self._folder = path if path.is_dir() else path.parent
        if not (self._folder / "variables/variables.index").is_file():
            raise PrunerError(
                f"{self._folder} has no variables/variables.index; "
                "weights that are frozen into the graph cannot be pruned"
            )
        super().__init__(str(self._folder / "variables/variables"))
        self._others = [path for path in files_in(self._folder) if path not in self.files]
        self.files += [self._folder, *self._others]

    def write_copy(self, destination: Path, names: Collection[str], replace: Replace) -> None:
        check_suffix(destination.name, "")
        fingerprint = self._folder / FINGERPRINT
        copy_files(set(self._others) - {fingerprint}, self._folder, destination)
        for name in ("assets", "variables"):  # TensorFlow makes `assets` even if it is empty.
            if (self._folder / name).is_dir():
                (destination / name).mkdir(exist_ok=True)
        self._write_bundle(str(destination / "variables/variables"), names, replace)
        if fingerprint.exists():
            with refusing(f"the graph of {self._folder} is damaged", ValueError):
                (destination / FINGERPRINT).write_bytes(saved_model_fingerprint(str(destination)))


def _latest_index(folder: Path) -> Path:
    """Return the `.index` file of a folder's latest checkpoint, or of its only one."""
    if (state_file := folder / STATE_FILE).is_file():
        with refusing(f"{state_file} is damaged", text_format.ParseError, UnicodeError):
            state = text_format.Parse(state_file.read_bytes(), checkpoint_state())
        # Only the name counts: in a folder that was copied, a full path leads to the original.
        name = PureWindowsPath(f"{state.model_checkpoint_path}.index").name
        index = folder / (".index" if name == "..index" else name)  # `folder/` is noted as `.`.
        if not index.is_file():
            raise PrunerError(f"{state_file} names {index.stem!r}, which is not in its folder")
        return index
    indexes = sorted(folder.glob("*.index"))
    if len(indexes) > 1:
        listed = ", ".join(path.stem for path in indexes)
        raise PrunerError(f"{folder} holds several checkpoints; name one: {listed}")
    return indexes[0]
