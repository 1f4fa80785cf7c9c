"""Limits on an uploaded checkpoint, checked from its index before any weight is read."""

import shutil
from contextlib import suppress
from pathlib import Path
from zipfile import BadZipFile, ZipFile

from starlette.datastructures import UploadFile

from pruner.api.archives import SAFE_COMPRESSIONS, CheckedReader
from pruner.api.settings import Settings, TooLargeError
from pruner.errors import PrunerError
from pruner.formats import open_checkpoint
from pruner.recipes.validation import shorten

SUFFIXES = (".safetensors", ".npz")
MAX_TENSORS = 10_000
MAX_INDEX_BYTES = 4 << 20


def save_checkpoint(upload: UploadFile, folder: Path, settings: Settings) -> Path:
    """Save an upload in `folder` under a fixed name, and refuse it if it is past a limit."""
    name = upload.filename or ""
    suffix = next(filter(name.lower().endswith, SUFFIXES), None)
    if suffix is None:
        raise PrunerError(f"the file's name must end in .safetensors or .npz, got {shorten(name)}")
    path = folder / f"upload{suffix}"
    with path.open("wb") as file:
        shutil.copyfileobj(upload.file, file)

    size = _inflated_size(path) if suffix == ".npz" else _safetensors_size(path)
    settings.check_size("the decompressed checkpoint", size, "max_body", "max_output")
    with open_checkpoint(path) as checkpoint:
        if len(checkpoint.tensors) > MAX_TENSORS:
            raise TooLargeError(f"the checkpoint is over the limit of {MAX_TENSORS} tensors")
        for tensor in checkpoint.tensors:
            settings.check_rank(shorten(tensor.name), len(tensor.shape))
    return path


def _safetensors_size(path: Path) -> int:
    size = path.stat().st_size
    with path.open("rb") as file:
        header_size = int.from_bytes(file.read(8), "little")
    if header_size <= size:  # Otherwise it is not safetensors, as opening it will say.
        _check_index(header_size)
    return size


def _inflated_size(path: Path) -> int:
    """Return the total size that an .npz's members declare. `zipfile` inflates no more."""
    members = []
    # Opening a damaged archive as a checkpoint says what is wrong with it.
    with suppress(BadZipFile, NotImplementedError), CheckedReader(path, _check_index) as file:
        members = ZipFile(file).infolist()
    if any(member.compress_type not in SAFE_COMPRESSIONS for member in members):
        raise PrunerError("an .npz must be stored or deflated, as NumPy writes it")
    return sum(member.file_size for member in members)


def _check_index(size: int) -> None:
    if size > MAX_INDEX_BYTES:
        raise TooLargeError(
            f"the checkpoint's list of tensors is over the limit of {MAX_INDEX_BYTES >> 20} MiB"
        )
