"""Models on the Hugging Face Hub, fetched into its client's usual cache."""

import glob
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import huggingface_hub

from pruner.errors import PrunerError
from pruner.formats.folders import EXPORTS
from pruner.formats.safetensors.config import CONFIG, read_config
from pruner.formats.safetensors.folder_contents import (
    USUAL_WEIGHTS,
    find_weights,
    is_weights,
    named_weights,
)
from pruner.formats.safetensors.index import INDEX_NAME, read_weight_map

_FORM = "hf://org/name, with an optional /folder and then an optional @revision"
_ADDRESS = re.compile(
    r"hf://(?P<repository>[\w.-]+(/[\w.-]+)?)(?P<path>(/(?!\.)[^/\\@]+)*)/?(@(?P<revision>.+?)/?)?"
)
_SUPPORTING_FILES = (
    *(f"*.{end}" for end in ("codes", "jinja", "json", "md", "model", "py", "spm", "tiktoken")),
    *("*.txt", "*.yaml", "LICEN[CS]E*", "NOTICE*"),
)
_OTHER_INDEXES = tuple(f"*.{end}.index.*json" for end in ("bin", "h5", "msgpack"))


def download(address: str) -> Path:
    """Fetch one copy of the weights with its config and tokenizer, and return their folder.

    An address that names a safetensors file or index gives that file instead.
    """
    match = _ADDRESS.fullmatch(address)
    if not match:
        raise PrunerError(f"{address!r} is not of the form {_FORM}")
    path = PurePosixPath(match["path"].lstrip("/"))
    if is_weights(path.name):
        remote = _RemoteFolder(address, match["repository"], match["revision"], path.parent)
        entry = remote.fetch([CONFIG, glob.escape(path.name)]) / path.name
        if not entry.is_file():
            raise PrunerError(f"{address} does not exist")
        remote.fetch(_with_shards(entry, entry.parent))
        return entry
    return _fetch_model(_RemoteFolder(address, match["repository"], match["revision"], path))


@dataclass
class _RemoteFolder:
    address: str
    repository: str
    revision: str | None
    path: PurePosixPath

    def fetch(self, patterns: Iterable[str], ignored: Iterable[str] = ()) -> Path:
        """Fetch the files that match, all from one commit, and return the local folder."""
        prefix = "".join(f"{glob.escape(part)}/" for part in self.path.parts)
        try:
            snapshot = huggingface_hub.snapshot_download(
                self.repository,
                revision=self.revision,
                allow_patterns=[prefix + pattern for pattern in patterns],
                ignore_patterns=[prefix + pattern for pattern in (*EXPORTS, *ignored)],
            )
        except Exception as error:  # The client passes on its HTTP library's errors as well.
            hint = f"\nThe form is {_FORM}" if "/" in (self.revision or "") else ""
            raise PrunerError(f"{self.address} could not be fetched: {error}{hint}") from error
        self.revision = Path(snapshot).name
        return Path(snapshot, self.path)


def _fetch_model(remote: _RemoteFolder) -> Path:
    folder = remote.fetch(_SUPPORTING_FILES, _OTHER_INDEXES)
    config = read_config(folder)
    named = named_weights(config)
    remote.fetch([glob.escape(named)] if named else USUAL_WEIGHTS)
    if not find_weights(folder, config):  # Perhaps they have an unusual name.
        remote.fetch(["*.safetensors"], ["*/*"])
    if remote.path.parts and not folder.is_dir():
        raise PrunerError(f"{remote.address} does not exist, or holds no safetensors weights")
    # Subfolders with a config hold other parts of the model.
    parts = sorted(path.parent for path in folder.glob(f"*/{CONFIG}"))
    if not (entry := find_weights(folder, config)):
        listed = ", ".join(f"hf://{remote.repository}/{remote.path / p.name}" for p in parts)
        raise PrunerError(
            f"{remote.address} has no safetensors weights of its own. "
            + (f"Name one of its parts: {listed}. " if parts else "")
            + "Pickle-based weights, such as pytorch_model.bin, can run code: convert them first"
        )
    remote.fetch([*_with_shards(entry, folder), "*/*.safetensors"])
    # A part that has only a pickle is copied, and never opened. Pooling has no weights.
    weighted = [part for part in parts if not part.name.endswith("Pooling")]
    if pickled := [part.name for part in weighted if not any(part.glob("*.safetensors"))]:
        remote.fetch(f"{glob.escape(name)}/pytorch_model*.bin*" for name in pickled)
    return folder


def _with_shards(entry: Path, folder: Path) -> list[str]:
    shards = read_weight_map(entry).values() if INDEX_NAME.fullmatch(entry.name) else []
    paths = map(entry.with_name, {entry.name, *shards})
    return [glob.escape(path.relative_to(folder).as_posix()) for path in paths]
