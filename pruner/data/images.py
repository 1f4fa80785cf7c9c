"""Reads a folder of images, with the model's own image processor."""

import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from pruner.data.batches import Batch, evenly_spaced
from pruner.data.labels import Classes, read_labels
from pruner.data.request import ReadRequest
from pruner.data.samples import Samples
from pruner.errors import PrunerError, PruningWarning
from pruner.recipes.validation import shorten

_IMAGES = 256
_BATCH_SIZE = 8
_SUFFIXES = (".avif", ".bmp", ".gif", ".jpeg", ".jpg", ".png", ".ppm", ".tif", ".tiff", ".webp")


def read_images(folder: Path, request: ReadRequest) -> Samples:
    processor = request.model.input_spec.image_processor
    if processor is None:
        raise request.lacks("a folder, which is read as images", "image processor")
    files = _image_files(folder)
    if not files:
        raise request.error(f"holds no images; their names must end in {', '.join(_SUFFIXES)}")
    labels = _labels(files, request)
    chosen = evenly_spaced(len(files), request.sample_limit(_IMAGES))

    def batches() -> Iterator[Batch]:
        for start in range(0, len(chosen), _BATCH_SIZE):
            rows = chosen[start : start + _BATCH_SIZE]
            images = [_opened(folder, files[row], request) for row in rows]
            try:
                # timm's processor gives nothing but torch tensors.
                features = request.accepted(processor(images=images, return_tensors="pt"))
            except (ValueError, RuntimeError) as error:
                raise PrunerError(
                    f"{request.source}, {files[rows[0]]} or one of the next images, does not suit "
                    f"the model's image processor: {error}"
                ) from error
            inputs = {key: np.asarray(values) for key, values in features.items()}
            yield Batch(inputs, None if labels is None else labels[rows])

    return Samples(batches(), request.purpose)


def _image_files(folder: Path) -> list[Path]:
    """Relative to `folder`. Links to folders are followed only at the top, so the search ends."""
    found = (path for top in folder.iterdir() for path in (top, *top.rglob("*")))
    images = (p.relative_to(folder) for p in found if p.suffix.lower() in _SUFFIXES and p.is_file())
    return sorted(
        (path for path in images if not any(part.startswith(".") for part in path.parts)),
        key=lambda path: path.parts,
    )


def _labels(files: list[Path], request: ReadRequest) -> NDArray[Any] | None:
    names = [path.parts[0] if len(path.parts) > 1 else None for path in files]
    label_names = request.model.input_spec.label_names
    subfolders = sorted(set(filter(None, names)))
    if any(map(Classes(label_names).knows, subfolders)):
        return read_labels(zip(map(str, files), names, strict=True), request)
    if len(subfolders) > 1 and label_names and request.needs_valid_labels:
        warnings.warn(
            f"{request.source} is taken as unlabelled, because its folders {shorten(subfolders)} "
            f"are named neither by class index nor by the labels {shorten(list(label_names))}",
            PruningWarning,
            stacklevel=2,
        )
    return None


def _opened(folder: Path, file: Path, request: ReadRequest) -> Image.Image:
    try:
        with Image.open(folder / file) as stored:
            image = ImageOps.exif_transpose(stored)
            if image.mode.startswith("I;16"):  # `convert` would clip these values, not scale them.
                image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
            return image.convert("RGB")
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise PrunerError(f"{request.source}, {file}, is no readable image: {error}") from error
