"""Reads the config of a whole Keras model, and the version of Keras that saved it."""

import zipfile
from pathlib import Path
from typing import Any

import h5py

from pruner.formats.keras.config import parse_config
from pruner.formats.keras.hdf5 import Hdf5File
from pruner.formats.keras.names import as_text

_METADATA = "metadata.json"


def hdf5_model_config(path: Path) -> dict[str, Any] | None:
    """Return the model config in an HDF5 file, or None if it holds only weights."""
    stored = _root_attributes(path).get("model_config")
    return None if stored is None else parse_config(as_text(stored), f"the model config in {path}")


def saved_loss(path: Path) -> Any:
    """Return the serialised loss of a whole model that Keras has loaded, or None if it has none."""
    if h5py.is_hdf5(path):
        stored = as_text(_root_attributes(path).get("training_config", "{}"))
        return parse_config(stored, f"the training config in {path}").get("loss")
    config = (path if path.is_dir() else zipfile.Path(path)) / "config.json"
    return (parse_config(config.read_bytes(), path).get("compile_config") or {}).get("loss")


def keras_version(path: Path) -> str:
    """Return the version in an HDF5 file or a `.keras` archive, or "" if it states none."""
    if h5py.is_hdf5(path):
        return as_text(_root_attributes(path).get("keras_version", ""))
    try:
        with zipfile.ZipFile(path) as archive:
            return str(parse_config(archive.read(_METADATA), path).get("keras_version", ""))
    except (OSError, zipfile.BadZipFile, KeyError):
        return ""


def _root_attributes(path: Path) -> dict[str, Any]:
    with path.open("rb") as stream:
        return Hdf5File(stream, path).attributes[""]
