"""Makes more calibration samples out of a few photographs, by random crops and flips."""

from collections.abc import Iterator
from itertools import chain, cycle
from typing import Any

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from pruner.data.batches import Batch
from pruner.data.samples import Samples

ENOUGH_IMAGES = 128
_MOST_COPIES = 3
"""Further crops of one photograph tell a fit little that is new."""
_LEAST_SIDE = 64
"""In a smaller image, a crop or a flip is likely to change what it shows, as with a digit."""
_LEAST_CROP = 0.7  # of each side


def has_too_few_photographs(samples: Samples) -> bool:
    """Return whether the model takes one large colour image, and there are few of those."""
    first, *others = tf.nest.flatten(samples.inputs[0])
    if others or first.ndim != 4 or first.dtype.kind != "f" or samples.count >= ENOUGH_IMAGES:
        return False
    channels, *sides = sorted(first.shape[1:])
    return bool(channels == 3 != first.shape[2] and min(sides) >= _LEAST_SIDE)


def with_crops_and_flips(samples: Samples) -> Samples:
    """Return the photographs and altered copies of them, up to about `ENOUGH_IMAGES` in all."""
    random = np.random.default_rng(0)

    def copies() -> Iterator[Batch]:
        missing = min(ENOUGH_IMAGES - samples.count, _MOST_COPIES * samples.count)
        for inputs in cycle(samples.inputs):
            batch = Batch(tf.nest.map_structure(lambda x: _cropped(x, random), inputs))
            yield batch
            if (missing := missing - batch.size) <= 0:
                return

    return Samples(chain(map(Batch, samples.inputs), copies()), samples.purpose, unit=samples.unit)


def _cropped(images: NDArray[Any], random: np.random.Generator) -> NDArray[Any]:
    """Resize a random part of each image to its full size, and mirror half of them."""
    axis, count = images.shape.index(3, 1), len(images)
    channels_last = np.moveaxis(images, axis, -1)
    sides = random.uniform(_LEAST_CROP, 1, (count, 2))
    starts = random.random((count, 2)) * (1 - sides)
    boxes = np.hstack([starts, starts + sides])  # top, left, bottom, right
    mirrored = random.random(count) < 0.5
    boxes[mirrored] = boxes[mirrored][:, [0, 3, 2, 1]]
    crops = tf.image.crop_and_resize(channels_last, boxes, range(count), channels_last.shape[1:3])
    return np.moveaxis(np.asarray(crops, images.dtype), -1, axis)
