from contextlib import closing

import keras
import numpy as np
import pytest

from pruner import PruningWarning, Recipe, prune_model
from pruner.data import Samples
from pruner.data.augmentation import ENOUGH_IMAGES, has_too_few_photographs, with_crops_and_flips
from pruner.data.batches import Batch


@pytest.mark.parametrize("axis", [1, 3])
def test_copies_are_crops_that_are_mirrored_only_from_left_to_right(axis):
    """The first channel rises downward, the second to the right, and the third is constant."""
    down, right = np.meshgrid(np.linspace(0, 1, 64), np.linspace(0, 1, 80), indexing="ij")
    images = np.stack([np.stack([down, right, 0 * down + 7], -1)] * (ENOUGH_IMAGES // 2))
    batch = Batch(np.moveaxis(images, -1, axis).astype("float32"))
    with (
        closing(Samples([batch], "calibration")) as few,
        closing(with_crops_and_flips(few)) as more,
    ):
        assert has_too_few_photographs(few)
        originals, copies = (np.moveaxis(x, axis, -1) for x in more.inputs)
    np.testing.assert_allclose(originals, images, atol=1e-6)
    heights, widths, constant = (copies[:, -1, -1] - copies[:, 0, 0]).T
    assert np.all((heights > 0.69) & (heights < 1) & (abs(widths) > 0.69) & (abs(constant) < 1e-5))
    assert {*np.sign(widths)} == {-1, 1}


@pytest.mark.parametrize("shape", [(4, 28, 28, 3), (4, 64, 64, 1), (ENOUGH_IMAGES, 64, 64, 3)])
def test_small_images_spectrograms_and_enough_photographs_are_left_alone(shape):
    with closing(Samples([Batch(np.zeros(shape, "float32"))], "calibration")) as samples:
        assert not has_too_few_photographs(samples)


def test_a_run_warns_if_the_photographs_are_still_too_few():
    model = keras.Sequential([keras.Input([64, 64, 3]), keras.layers.Conv2D(4, 3, 4)])
    images = np.random.default_rng(0).random((6, 64, 64, 3), "float32")
    with pytest.warns(PruningWarning, match="3 calibration images are too few"):
        prune_model(model, Recipe(sparsity=0.5), images[:3], images[3:])
