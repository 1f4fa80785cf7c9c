"""The manifest of a packed file, which lists the original files. docs/packing.md has the format."""

import zlib
from collections.abc import Mapping
from pathlib import Path, PurePath
from typing import Literal

from pydantic import BaseModel, NonNegativeInt, PositiveInt

from pruner.errors import PrunerError
from pruner.formats.safetensors.shard import PACKED_VERSION_KEY

VERSION = 1
HEADS = "heads"
_MANIFEST_KEY = "manifest"
_CHECKSUM_KEY = "crc32"

Container = Literal["safetensors", "npz", "folder"]
Kind = Literal["safetensors", "npy", "other"]
Sizes = tuple[PositiveInt, ...]


class Member(BaseModel):
    """One file of the checkpoint, or one entry of an `.npz` archive."""

    path: str
    kind: Kind
    head: NonNegativeInt
    """The number of bytes before its first tensor: its header, or all of a file without tensors."""
    crc32: int
    deflated: bool = False
    tilings: dict[str, tuple[Sizes, Sizes]] = {}
    """The view and the block of each tensor that has an index."""


class Manifest(BaseModel):
    container: Container
    members: list[Member]

    def to_metadata(self) -> dict[str, str]:
        text = self.model_dump_json(exclude_defaults=True)
        return {
            PACKED_VERSION_KEY: str(VERSION),
            _MANIFEST_KEY: text,
            _CHECKSUM_KEY: _checksum(text),
        }

    @classmethod
    def from_metadata(cls, metadata: Mapping[str, str], path: Path) -> "Manifest":
        version = metadata.get(PACKED_VERSION_KEY)
        if version is None:
            raise PrunerError(f"{path} is not a packed file; `pruner pack` makes one")
        if version != str(VERSION):
            raise PrunerError(
                f"{path} is packed in version {version!r}, and this pruner reads version "
                f"{VERSION}; a newer pruner may read it"
            )
        text = metadata.get(_MANIFEST_KEY, "")
        if metadata.get(_CHECKSUM_KEY) != _checksum(text):
            raise ValueError("its manifest fails the checksum")
        manifest = cls.model_validate_json(text)
        for member in manifest.members:
            parts = PurePath(member.path)  # On Windows, backslashes and drives count too.
            if manifest.container == "folder" and (parts.anchor or ".." in parts.parts):
                raise ValueError(f"{member.path!r} is outside the folder")
        return manifest


def values_key(name: str) -> str:
    return f"values/{name}"


def index_key(name: str) -> str:
    return f"index/{name}"


def _checksum(text: str) -> str:
    return f"{zlib.crc32(text.encode()):08x}"
