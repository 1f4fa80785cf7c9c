"""Chooses the reader for the data that was given."""

import os
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import Any

from pruner.data.images import read_images
from pruner.data.npz import read_npz
from pruner.data.objects import read_object
from pruner.data.request import ReadRequest
from pruner.data.runnable import Runnable
from pruner.data.samples import Purpose, Samples, in_whole_batches
from pruner.data.text_files import read_jsonl, read_txt
from pruner.recipes.data import DataFile
from pruner.recipes.paths import user_path

_READERS: dict[str, Callable[[Path, ReadRequest], Samples]] = {
    ".npz": read_npz,
    ".txt": read_txt,
    ".jsonl": read_jsonl,
}


def load_samples(given: Any, model: Runnable, *, purpose: Purpose) -> Samples:
    """Read a recipe's `DataFile`, a path or Python data once, into batches for `model`."""
    if isinstance(given, DataFile):
        request = ReadRequest(
            model, purpose, f"{purpose} data {given.data}", given.samples, given.length
        )
        samples = _read_file(user_path(given.data), request)
    elif isinstance(given, str | os.PathLike):
        request = ReadRequest(model, purpose, f"{purpose} data {os.fspath(given)}")
        samples = _read_file(user_path(given), request)
    else:
        request = ReadRequest(model, purpose, f"the {purpose} data")
        samples = read_object(given, request)
    if size := model.input_spec.batch_size:
        with closing(samples):
            samples = in_whole_batches(samples, size)
    if not samples.count:
        samples.close()
        raise request.error(f"does not fill the model's batch of {size}" if size else "is empty")
    return samples


def _read_file(path: Path, request: ReadRequest) -> Samples:
    try:
        path.stat()
        reader = read_images if path.is_dir() else _READERS.get(path.suffix.lower())
        if reader is None:
            hint = "; save an array with np.savez" * (path.suffix.lower() == ".npy")
            ends = ", ".join(_READERS)
            raise request.error(f"must be a folder of images, or end in {ends}{hint}")
        return reader(path, request)
    except OSError as error:
        raise request.error(f"cannot be read: {error.strerror or error}") from error
