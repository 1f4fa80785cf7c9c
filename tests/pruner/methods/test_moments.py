import numpy as np
import tensorflow as tf

from pruner.methods.calibration.moments import Moments


def test_blended_moments_are_those_of_the_blended_targets():
    random = np.random.default_rng(0)
    x, y, kernel = (random.normal(1, size=shape) for shape in ((2, 9, 3), (2, 9, 4), (2, 3, 4)))
    moments = Moments()
    moments.add(tf.constant(x), tf.constant(y), tf.ones([1, 9, 1], tf.float64))

    blended = moments.blended_with(tf.constant(kernel), 0.25)

    targets = 0.25 * y + 0.75 * x @ kernel
    centred_x, centred_targets = (rows - rows.mean(1, keepdims=True) for rows in (x, targets))
    np.testing.assert_allclose(blended.y, targets.mean(1, keepdims=True))
    np.testing.assert_allclose(blended.xy, centred_x.swapaxes(1, 2) @ centred_targets)
    np.testing.assert_allclose(blended.yy, np.square(centred_targets).sum(1, keepdims=True))
