"""Samples at another scale than the training data are refused, and other samples never are."""

import keras
import numpy as np
import pytest
import torch
from keras import layers

from pruner import PrunerError, Recipe, compare, export_onnx, shrink_model
from pruner.data import load_samples
from pruner.evaluation.scaling import find_wrong_scale
from pruner.formats import open_checkpoint
from pruner.models import kind_of
from pruner.models.keras.model import KerasModel
from pruner.models.saved_model.model import SavedModel

RANDOM = np.random.default_rng(0)
IMAGES = RANDOM.random((64, 8, 8, 3), "float32")
OTHER_DOMAINS = [
    RANDOM.normal(size=IMAGES.shape).astype("float32"),
    (IMAGES > 0.98).astype("float32"),
    IMAGES / 100,
    0 * IMAGES,
    IMAGES.mean((1, 2, 3), keepdims=True) + 0 * IMAGES,
    np.concatenate([IMAGES[:1] * 9999, IMAGES[1:]]),
]


def convolutional(*first, images=IMAGES, momentum=0.0):
    """Return a classifier whose batch norm has seen `images` once."""
    keras.utils.set_random_seed(0)
    hidden = [layers.Conv2D(8, 3), layers.BatchNormalization(momentum=momentum), layers.ReLU()]
    head = [layers.Flatten(), layers.Dense(4, "softmax")]
    model = keras.Sequential([keras.Input([8, 8, 3]), *first, *hidden, *head])
    model(images, training=True)
    return model


def message(model, samples):
    fault = find_wrong_scale(model, load_samples(samples, model, purpose="evaluation"))
    return fault.message if fault else ""


def opened(folder):
    with open_checkpoint(folder) as checkpoint:
        return kind_of(folder).open(folder, checkpoint)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["keras", "saved model"])
def test_batch_norm_statistics_show_a_wrong_scale(kind, tmp_path):
    model = KerasModel(convolutional())
    if kind == "saved model":
        model.model.export(str(tmp_path), verbose=False)
        model = SavedModel(tmp_path)
    assert "dividing by 255" in message(model, (255 * IMAGES).astype("uint8"))
    assert "dividing by about 990" in message(model, 1000 * IMAGES)
    assert not any(message(model, samples) for samples in [IMAGES, *OTHER_DOMAINS])


def test_samples_that_the_model_would_scale_again_are_found():
    normalization = layers.Normalization()
    normalization.adapt(255 * IMAGES)
    for first in (layers.Rescaling(1 / 255), normalization):
        model = KerasModel(convolutional(first, images=255 * IMAGES))
        assert "multiplying by 255" in message(model, IMAGES)
        assert not message(model, 255 * IMAGES)


@pytest.mark.slow
@pytest.mark.parametrize("scale", [1e-3, 1, 255])
@pytest.mark.parametrize("momentum", [0.99, 1])
def test_statistics_of_little_or_no_training_never_stop_the_training_data(scale, momentum):
    model = convolutional(layers.Rescaling(scale), momentum=momentum)
    assert not message(KerasModel(model), IMAGES)


def test_a_run_and_a_comparison_stop():
    model = convolutional()
    with pytest.raises(PrunerError, match=r"calibration data is not scaled .* 0.* to 255"):
        shrink_model(model, Recipe(shrink=0.5), 255 * IMAGES[:32], IMAGES[32:])
    labels = np.argmax(model(IMAGES), 1)
    with pytest.raises(PrunerError, match="evaluation data is not scaled"):
        compare(model, model, (255 * IMAGES, labels))


def test_labels_can_show_that_the_model_was_trained_at_the_given_scale():
    model = convolutional()
    assert compare(model, model, (255 * IMAGES, np.argmax(model(255 * IMAGES), 1))).dense == 1


def test_hugging_face_models_show_it_by_a_batch_norm_or_by_their_processor(tmp_path):
    import transformers as hf

    pixels = IMAGES.transpose(0, 3, 1, 2)
    resnet = hf.ResNetModel(hf.ResNetConfig(embedding_size=8, hidden_sizes=[8], depths=[1]))
    resnet.embedder.embedder.normalization.momentum = 1
    resnet(torch.tensor(pixels))
    resnet.save_pretrained(tmp_path / "resnet")
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    hf.ViTModel(hf.ViTConfig(image_size=8, patch_size=4, **sizes)).save_pretrained(tmp_path / "vit")
    hf.ViTImageProcessor(size={"height": 8, "width": 8}).save_pretrained(tmp_path / "vit")
    for model in map(opened, tmp_path.iterdir()):
        assert "dividing by 255" in message(model, 255 * pixels)
        assert not any(message(model, x.transpose(0, 3, 1, 2)) for x in [IMAGES, *OTHER_DOMAINS])


def test_standardised_samples_are_refused_by_a_model_that_standardises_by_itself():
    standardised = np.random.default_rng(0).normal(size=(256, 12)).astype("float32")
    table = 80 + standardised * np.linspace(5, 20, 12, dtype="float32")
    normalization = layers.Normalization()
    normalization.adapt(table)
    model = KerasModel(keras.Sequential([keras.Input([12]), normalization, layers.Dense(2)]))
    assert "in their own units" in message(model, standardised)
    assert not any(message(model, samples) for samples in (table, table / 10, table + 100))


def test_an_export_takes_no_int8_ranges_from_samples_at_the_wrong_scale(tmp_path):
    with pytest.raises(PrunerError, match="dividing by 255"):
        export_onnx(convolutional(), tmp_path / "m.onnx", int8=True, samples=255 * IMAGES)
    assert not list(tmp_path.iterdir())


def test_two_inputs_may_share_a_wrong_scale():
    inputs = [keras.Input([8, 8, 3]) for _ in range(2)]
    joined = layers.Conv2D(8, 3)(layers.Concatenate()(inputs))
    model = keras.Model(inputs, layers.BatchNormalization(momentum=0)(joined))
    model([IMAGES, IMAGES[::-1]], training=True)
    assert "dividing by 255" in message(KerasModel(model), [255 * IMAGES, 255 * IMAGES[::-1]])


def test_a_wrong_scale_shows_in_batches_of_one():
    hidden, rows = [layers.Dense(8), layers.BatchNormalization(momentum=0)], IMAGES.reshape(64, -1)
    model = keras.Sequential([keras.Input(rows.shape[1:]), *hidden])
    model(rows, training=True)
    assert "dividing by 255" in message(KerasModel(model), iter(255 * rows[:, None]))
    assert not message(KerasModel(model), iter(rows[:, None]))
