import keras
import numpy as np
import pytest
import tensorflow as tf
from keras.layers import Conv1D, Conv2D, Conv3D, Dense, EinsumDense

from pruner import Recipe, prune_model
from pruner.methods.calibration.moments import Moments
from pruner.models import linear
from pruner.models.keras.forms import linear_form
from pruner.models.keras.weights import model_weights
from tests.pruner.methods.samples import correlated, relative_error, sequential

pytestmark = pytest.mark.slow

FIRST = {"data_format": "channels_first"}
LAYERS = {
    "dense": ((3, 6), lambda: Dense(4)),
    "heads": ((3, 6), lambda: EinsumDense("abc,cde->abde", (3, 2, 4), bias_axes="de")),
    "from heads": ((3, 2, 4), lambda: EinsumDense("abcd,cde->abe", (3, 6), bias_axes="e")),
    "transposed": ((3, 6), lambda: EinsumDense("...c,dc->...d", 4, bias_axes="d")),
    "crossed": ((2, 3, 4), lambda: EinsumDense("abcd,deb->aec", (6, 3), bias_axes="c")),
    "per position": ((3, 6), lambda: EinsumDense("abc,bcd->abd", (3, 4), bias_axes="bd")),
    "1d": ((9, 4), lambda: Conv1D(6, 3, strides=2)),
    "1d causal": ((9, 4), lambda: Conv1D(6, 3, padding="causal", dilation_rate=2)),
    "1d causal stride": ((9, 4), lambda: Conv1D(6, 3, padding="causal", strides=2)),
    "1d first": ((4, 9), lambda: Conv1D(6, 2, padding="same", **FIRST)),
    "2d stride": ((7, 8, 3), lambda: Conv2D(4, (3, 2), strides=(2, 3), padding="same")),
    "2d wide stride": ((11, 12, 3), lambda: Conv2D(4, (1, 2), strides=4, padding="same")),
    "2d dilated": ((7, 8, 3), lambda: Conv2D(4, (2, 3), dilation_rate=(3, 2), padding="same")),
    "2d groups": ((6, 5, 4), lambda: Conv2D(6, 3, groups=2)),
    "2d first": ((3, 6, 5), lambda: Conv2D(4, (2, 3), **FIRST)),
    "3d stride": ((5, 4, 6, 2), lambda: Conv3D(4, (2, 3, 2), strides=(2, 1, 3), padding="same")),
    "3d dilated": ((5, 4, 6, 2), lambda: Conv3D(4, 2, dilation_rate=(2, 1, 3))),
    "3d groups": ((4, 4, 4, 4), lambda: Conv3D(4, 2, groups=2)),
}


@pytest.mark.parametrize(("shape", "make"), LAYERS.values(), ids=LAYERS)
def test_the_reported_error_is_that_of_the_real_output(shape, make, monkeypatch):
    monkeypatch.setattr(linear, "_PATCH_VALUES", 5000)
    model, x = sequential(shape, make()), correlated(40, *shape)
    before = model(x)

    report = prune_model(model, Recipe(sparsity=0.5), x, x)

    kernel = report.tensors[0]
    assert kernel.method == "reconstruct"
    assert kernel.error == pytest.approx(relative_error(model(x), before), rel=1e-3)
    assert np.count_nonzero(model.weights[0].numpy() == 0) == kernel.removed


@pytest.mark.parametrize("name", [name for name in LAYERS if name[0].isdigit()])
def test_rows_times_matrices_is_the_convolution(name):
    shape, make = LAYERS[name]
    model, x = sequential(shape, make()), tf.constant(correlated(3, *shape))
    weight = model_weights(model)[0]
    form, kernel = linear_form(weight), tf.convert_to_tensor(weight.variable)
    expected = model(x) if form.outputs_last else keras.ops.moveaxis(model(x), 1, -1)

    groups = form.rows(x) @ form.matrices(kernel)

    product = np.concatenate(groups, axis=-1).reshape(expected.shape)
    np.testing.assert_allclose(product, expected, atol=1e-4)
    np.testing.assert_array_equal(form.kernel(form.matrices(kernel), kernel), kernel)


def test_moments_of_uneven_batches_are_those_of_the_whole_despite_a_huge_mean():
    x, y = correlated(1, 300, 5) + 3000, correlated(1, 300, 3, seed=1)
    repeats = np.arange(300) % 3 + 1
    weights, moments = np.float32(repeats)[None, :, None], Moments()
    for rows in np.split(np.arange(300), [1, 1, 40, 250]):
        moments.add(*(tf.constant(values[:, rows]) for values in (x, y, weights)))

    # A row with a weight of 3 counts as that row three times.
    x, y = (np.repeat(values[0], repeats, axis=0).astype("float64") for values in (x, y))
    centred = x - x.mean(axis=0)
    assert relative_error(moments.xx[0], centred.T @ centred) < 1e-3
    assert relative_error(moments.xy[0], centred.T @ y) < 1e-2
    assert relative_error(moments.uncentred().xx[0], x.T @ x) < 1e-5
    assert relative_error(moments.mean_squares()[0, :, 0], np.mean(x * x, axis=0)) < 1e-5


def test_a_gram_matrix_that_is_made_from_blocks_is_numpys(monkeypatch):
    monkeypatch.setattr("pruner.methods.calibration.moments._SMALLEST_HALVED", 4)
    x, moments = correlated(2, 50, 21), Moments()
    moments.add_all((rows, rows, tf.ones([1, 5, 1])) for rows in tf.split(x, 10, axis=1))
    assert relative_error(moments.uncentred().xx, x.transpose(0, 2, 1) @ x) < 1e-5
