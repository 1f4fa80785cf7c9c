import keras
import numpy as np
import pytest

from pruner import ops
from tests.ops import oracles
from tests.ops.helpers import assert_same, random


def stack(inputs):
    x = ops.ExpandSize([-1, -1, -1, -1, 2])(inputs)
    x = ops.Tile(np.array([1, 2, 1, 1, 1]))(x)
    return ops.ExtractVolumePatches(2, (1, 2, 1), "SAME", rates=[1, 1, 2, 1, 1])(x)


@pytest.mark.parametrize("dtype", ["float32", "int32"])
def test_a_model_saves_and_loads(tmp_path, dtype):
    inputs = keras.Input([None, 4, 3, 1], dtype=dtype)
    keras.Model(inputs, stack(inputs)).save(tmp_path / "model.keras")
    model = keras.saving.load_model(tmp_path / "model.keras")
    assert (model.output.shape, model.output.dtype) == ((None, None, 2, 3, 16), dtype)
    x = (100 * random([2, 3, 4, 3, 1])).astype(dtype)
    tiled = np.tile(x, [1, 2, 1, 1, 2])
    expected = oracles.extract_volume_patches(tiled, (2, 2, 2), (1, 2, 1), "SAME", (1, 2, 1))
    assert_same(model(x), expected)


@pytest.mark.slow
def test_a_model_trains_through_the_layers_under_xla():
    inputs = keras.Input([2, 4, 3, 1])
    scale = keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros")
    model = keras.Model(inputs, stack(scale(inputs)))
    model.compile(keras.optimizers.SGD(4.0), "mse", jit_compile=True)
    x = random([4, 2, 4, 3, 1], np.float32)
    model.fit(x, stack(3 * x), epochs=20, verbose=0)
    np.testing.assert_allclose(scale.kernel, [[3]], rtol=0.01)


def test_bad_arguments_show_while_the_model_is_built():
    with pytest.raises(ValueError, match="ExtractVolumePatches: strides must be from 1"):
        ops.ExtractVolumePatches(2, 0, "SAME")
    with pytest.raises(ValueError, match=r"each axis of shape \[None, 3\]"):
        ops.Tile([2])(keras.Input([3]))
