import keras
import numpy as np
import pytest

from pruner import PrunerError, PruningWarning, Recipe, prune_model
from tests.mask_oracle import expected_mask


def network(dtype="float32"):
    keras.utils.set_random_seed(0)
    return keras.Sequential(
        [
            keras.Input((4, 4, 3)),
            keras.layers.Conv2DTranspose(6, 2, name="up", dtype=dtype),
            keras.layers.Flatten(dtype=dtype),
            keras.layers.Dense(5, bias_initializer="ones", name="head", dtype=dtype),
        ]
    )


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float64"])
def test_kernels_get_the_oracles_masks_and_the_report_counts_them(dtype):
    model = network(dtype)
    up, up_bias, head, head_bias = model.get_weights()
    report = prune_model(model, Recipe(sparsity=0.6, block=(2, 4)))

    masks = [
        expected_mask(kernel, sparsity=0.6, block=(2, 4), layout=layout)
        for kernel, layout in ((up, "ssoi"), (head, "io"))
    ]
    expected = [np.where(masks[0], up, 0), up_bias, np.where(masks[1], head, 0), head_bias]
    for actual, wanted in zip(model.get_weights(), expected, strict=True):
        assert actual.tobytes() == wanted.astype(actual.dtype).tobytes()
    assert [report[name].removed for name in ("up/kernel", "head/kernel")] == [
        (~mask).sum() for mask in masks
    ]
    assert "head/kernel" in str(report)


def test_nan_names_the_tensor_and_leaves_the_model_as_it_was():
    model = network()
    weights = model.get_weights()
    weights[2][3, 3] = np.nan
    model.set_weights(weights)
    with pytest.raises(PrunerError, match="head/kernel holds NaN"):
        prune_model(model, Recipe(sparsity=0.5))
    np.testing.assert_equal(model.get_weights(), weights)


def test_a_threshold_below_every_score_is_an_error():
    with pytest.raises(PrunerError, match="would prune nothing: the lowest block score is"):
        prune_model(network(), Recipe(threshold=1e-9, block=(2, 2)))


def test_emptying_a_layer_gets_a_warning():
    with pytest.warns(PruningWarning, match="head/kernel loses all its weights"):
        report = prune_model(network(), Recipe(rules=[{"match": "head/*", "sparsity": 1}]))
    assert report["head/kernel"].threshold is None


@pytest.mark.slow
def test_a_weight_average_cannot_bring_dense_weights_back():
    model = network()
    model.compile(keras.optimizers.SGD(0.0, use_ema=True), "mse", run_eagerly=True)
    data = np.ones((2, 4, 4, 3)), np.ones((2, 5))
    model.fit(*data, verbose=0)
    prune_model(model, Recipe(sparsity=0.5))
    model.fit(*data, verbose=0)
    assert np.mean(model.get_weights()[2] == 0) == 0.5


def test_lora_gets_a_warning():
    model = network()
    model.get_layer("head").enable_lora(2)
    with pytest.warns(PruningWarning, match="LoRA"):
        prune_model(model, Recipe(sparsity=0.5))


def test_averages_are_masked_wherever_the_model_holds_its_optimizers():
    model = keras.Sequential([keras.Input([8]), keras.layers.Dense(8)])
    optimizer = keras.optimizers.SGD(use_ema=True)
    optimizer.apply([keras.ops.zeros_like(v) for v in model.weights], model.weights)
    model.my_optimizers = {"only": [optimizer]}

    prune_model(model, Recipe(sparsity=0.5))

    optimizer.finalize_variable_values(model.weights)
    assert np.mean(model.get_weights()[0] == 0) == 0.5


@pytest.mark.slow
def test_a_stateful_model_gets_only_batches_of_its_size_and_keeps_its_state():
    layers = [keras.layers.GRU(8, stateful=True), keras.layers.Dense(8, name="head")]
    model = keras.Sequential([keras.Input(batch_shape=[6, 3, 4]), *layers])
    samples = np.random.default_rng(0).normal(size=(63, 3, 4)).astype("float32")

    report = prune_model(model, Recipe(sparsity=0.5, recover={}), samples)

    assert (report["head/kernel"].method, report.comparison.samples) == ("reconstruct", 6)
    assert not model.layers[0].states[0].numpy().any()
