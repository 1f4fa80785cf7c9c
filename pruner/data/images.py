"""Reads a folder of images, with the model's image processor."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps
from PIL.TiffImagePlugin import PHOTOMETRIC_INTERPRETATION

from pruner.data.batches import Batch, evenly_spaced, in_batches_of
from pruner.data.request import ReadRequest
from pruner.data.samples import Samples
from pruner.errors import warn
from pruner.formats.folders import files_in
from pruner.recipes.validation import shorten

_IMAGES = 256
_BATCH_SIZE = 8
_SUFFIXES = (".avif", ".bmp", ".gif", ".jpeg", ".jpg", ".png", ".ppm", ".tif", ".tiff", ".webp")
_WHITE_LEVELS = {"I": (255, 4095, 65535), "F": (1, 255)}
"""The usual values for white, by the first letter of Pillow's modes with more than 8 bits."""
_SAVE_IN_EIGHT_BITS = "save the images with 8 bits a channel, or give arrays in an .npz file"


def read_images(folder: Path, request: ReadRequest) -> Samples:
    processor = request.model.input_spec.image_processor
    if processor is None:
        raise request.lacks("a folder, which is read as images", "image processor")
    files = _image_files(folder)
    if not files:
        raise request.error(f"holds no images; their names must end in {', '.join(_SUFFIXES)}")
    labels = _labels(files, request)
    chosen = evenly_spaced(len(files), request.sample_limit(_IMAGES))
    mode = "L" if request.model.input_spec.image_channels == 1 else "RGB"
    white_levels = _white_levels(folder, [files[row] for row in chosen], request)

    def sample(row: int) -> Batch:
        # Alone, an image is not padded to the size of others, and may keep its aspect ratio.
        with _opened(folder, files[row], request) as stored:
            image = _in_eight_bits(ImageOps.exif_transpose(stored), white_levels).convert(mode)
        try:
            # timm's processor gives nothing but torch tensors.
            features = request.accepted(processor(images=[image], return_tensors="pt"))
        except (ValueError, RuntimeError) as error:
            problem = f"does not suit the model's image processor: {error}"
            raise request.error_at(str(files[row]), problem) from error
        inputs = {key: np.asarray(values) for key, values in features.items()}
        return Batch(inputs, None if labels is None else labels[row : row + 1])

    return Samples(map(sample, chosen), request.purpose, partial(in_batches_of, _BATCH_SIZE))


def _image_files(folder: Path) -> list[Path]:
    """Return the paths of the images that are not hidden, relative to `folder`."""
    images = (path for path in files_in(folder) if path.suffix.lower() in _SUFFIXES)
    return sorted(path.relative_to(folder) for path in images if not path.name.startswith("."))


def _labels(files: list[Path], request: ReadRequest) -> NDArray[Any] | None:
    names = [path.parts[0] if len(path.parts) > 1 else None for path in files]
    label_names = request.model.input_spec.label_names
    subfolders = sorted(set(filter(None, names)))
    if any(map(request.label_reader.names_a_class, subfolders)):
        return request.label_reader.read_all(zip(map(str, files), names, strict=True))
    if len(subfolders) > 1 and label_names and request.needs_valid_labels:
        warn(
            f"{request.source} is taken as unlabelled, because its folders {shorten(subfolders)} "
            f"are named neither by class index nor by the labels {shorten(list(label_names))}"
        )
    return None


@contextmanager
def _opened(folder: Path, file: Path, request: ReadRequest) -> Iterator[Image.Image]:
    """Open an image. Its pixels are decoded on first use, so errors in the block name it too."""
    try:
        with Image.open(folder / file) as image:
            yield image
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise request.error_at(str(file), f"is no readable image: {error}") from error


def _white_levels(folder: Path, files: list[Path], request: ReadRequest) -> dict[str, int]:
    """Return the value that means white in images of wide integers ("I") and of floats ("F").

    Files do not record it, so it is the lowest usual level that covers all such images.
    """
    peaks: dict[str, list[tuple[float, str]]] = {}
    for file in files:
        with _opened(folder, file, request) as image:
            if (kind := image.mode[0]) not in _WHITE_LEVELS:
                continue
            pixels = np.asarray(image)
            is_inverted = getattr(image, "tag_v2", {}).get(PHOTOMETRIC_INTERPRETATION) == 0
        if is_inverted or not pixels.min() >= 0:
            problem = "stores white as 0" if is_inverted else "has negative or NaN pixels"
            raise request.error_at(str(file), f"{problem}; {_SAVE_IN_EIGHT_BITS}")
        peaks.setdefault(kind, []).append((float(pixels.max()), str(file)))
    levels = {}
    for kind, found in peaks.items():
        peak, name = max(found)
        level = next((level for level in _WHITE_LEVELS[kind] if peak <= level), None)
        # Floats a little above 1 would be nearly black on a scale of 255.
        if level is None or (kind == "F" and 1 < peak < 16):
            problem = f"has pixels up to {peak:g}, which fits no usual scale; {_SAVE_IN_EIGHT_BITS}"
            raise request.error_at(name, problem)
        if kind == "F" and level > 1 and (dim := [each for top, each in found if 0 < top < 1]):
            problem = f"has pixels below 1, and {name} up to {peak:g}; {_SAVE_IN_EIGHT_BITS}"
            raise request.error_at(dim[0], problem)
        levels[kind] = level
    return levels


def _in_eight_bits(image: Image.Image, white_levels: dict[str, int]) -> Image.Image:
    """Scale wide pixels to 0 to 255. Pillow's `convert` would clip them."""
    if (level := white_levels.get(image.mode[0])) is None:
        return image
    return Image.fromarray(np.rint(np.asarray(image) * (255 / level)).astype(np.uint8))
