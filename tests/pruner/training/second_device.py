"""Checks that scores and masks stay with weights that lie on the second of two logical CPUs.

Devices must be set up before TensorFlow starts, so `distributed_worker` calls this in its process.
"""

from contextlib import contextmanager
from unittest import mock

import numpy as np
import tensorflow as tf
from tensorflow.python.framework import op_callbacks, ops

from pruner import PruningHook, Recipe, compute_mask
from tests.mask_oracle import expected_mask
from tests.pruner.training.helpers import network

DEVICE = "/device:CPU:1"
WEIGHTS = np.random.default_rng(0).normal(size=(9, 14)).round(1).astype("float32")


@contextmanager
def nothing_leaves_the_device():
    """Fail if flags or floats with a matrix's axes are computed elsewhere, or handed to NumPy."""
    strays = []

    def is_watched(tensor):
        return tensor.ndim > 1 and (tensor.dtype.is_floating or tensor.dtype.is_bool)

    def after_op(op_type, inputs, attrs, outputs, op_name=None, graph=None):
        if graph is None:
            strays.extend(op_type for x in outputs if is_watched(x) and DEVICE not in x.device)

    def to_numpy(tensor, convert=ops.EagerTensor._numpy):
        strays.extend(["numpy"] * is_watched(tensor))
        return convert(tensor)

    op_callbacks.add_op_callback(after_op)
    try:
        with (
            mock.patch.object(ops._EagerTensorBase, "_numpy", to_numpy),
            mock.patch("pruner.masks.host._bits", side_effect=AssertionError("ran in NumPy")),
        ):
            yield
    finally:
        op_callbacks.remove_op_callback(after_op)
    assert strays == []


def check_compute_mask():
    with tf.device(DEVICE):
        weights = tf.Variable(WEIGHTS)
    for options in (
        {"sparsity": 0.6},
        {"sparsity": 0.6, "block": (2, 4), "layout": "oi", "balanced": True, "pooling": "max"},
        {"pattern": "2:4"},
        {"threshold": 0.55},
    ):
        with nothing_leaves_the_device():
            mask = compute_mask(weights, **options)
        assert DEVICE in mask.device
        np.testing.assert_array_equal(mask, expected_mask(WEIGHTS, **options))


def check_updates():
    schedule = {"begin_step": 1, "end_step": 1}
    for options in ({"sparsity": 0.6, "block": (3, 2), "allocation": "global"}, {"shrink": 0.5}):
        recipe = Recipe(**options, schedule=schedule)
        on_first_device = PruningHook(network(), recipe)
        on_first_device.step()
        with tf.device(DEVICE):
            model = network()
        hook = PruningHook(model, recipe)
        with nothing_leaves_the_device():
            hook.step()
        for name, mask in hook.masks.items():
            assert DEVICE in mask.device
            assert not np.all(mask)
            np.testing.assert_array_equal(mask, on_first_device.masks[name])
