"""A mask, small enough to keep for every tensor of a large checkpoint."""

import io

import numpy as np
from numpy.typing import NDArray
from PIL import Image

_LONGEST_SIDE = 128


def mask_picture(kept: NDArray[np.bool_]) -> bytes:
    """Draw `[..., outputs]` as a PNG whose pixels are the kept share of the cells under them."""
    rows = kept.reshape(-1, kept.shape[-1])
    # Four samples a side for each pixel show the density as well as all would, far sooner.
    down, across = (max(1, side // (4 * _LONGEST_SIDE)) | 1 for side in rows.shape)
    image = Image.fromarray(rows[::down, ::across] * np.uint8(255))
    size = (min(image.width, _LONGEST_SIDE), min(image.height, _LONGEST_SIDE))
    png = io.BytesIO()
    image.resize(size, Image.Resampling.BOX).save(png, "PNG", compress_level=1)
    return png.getvalue()
