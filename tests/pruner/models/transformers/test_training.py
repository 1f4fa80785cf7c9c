from contextlib import nullcontext

import numpy as np
import pytest
import tensorflow as tf
import torch
from safetensors.torch import load_file, save_file

from pruner.formats.safetensors.model_folder import ModelFolder
from pruner.models.protocol import Shrinkable, Trainable
from pruner.models.transformers import training
from tests.pruner.models.transformers.folders import (
    batch_for,
    make_folder,
    open_folder,
    stock_module,
)


@pytest.fixture(autouse=True)
def exact_products(monkeypatch):
    """A processor with bfloat16 instructions would round the products, and others would not."""
    monkeypatch.setattr(training, "_bfloat16_products", nullcontext)


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=1e-3, atol=1e-5)


def names_in(folder):
    return [info.name for info in ModelFolder(folder).tensors]


def stock_pass(module, batch):
    """The logits and hidden states, without padding."""
    arguments = {name: torch.tensor(values) for name, values in batch.items()}
    if module.config.is_encoder_decoder:
        arguments["labels"] = arguments["input_ids"]
    result = module(**arguments, output_hidden_states=True)
    states = [
        x
        for key, layer_states in result.items()
        if key.endswith("hidden_states")
        for x in layer_states
    ]
    mask = arguments.get("attention_mask")
    return [x[mask.bool()] if x.ndim == 3 else x for x in (result.logits, *states)]


def squares(activations):
    return tf.add_n(
        [tf.reduce_mean(x**2) for x in (*activations.outputs, *activations.states.values())]
    )


@pytest.mark.parametrize("kind", ["bert", "gpt2", "t5", "resnet"])
def test_gradients_are_those_of_torch(folder_of, kind):
    folder = folder_of(kind)
    model, module = open_folder(folder), stock_module(folder)
    assert isinstance(model, Trainable)
    assert isinstance(model, Shrinkable)
    batch, student = batch_for(model), model.student(names_in(folder))
    sum(x.square().mean() for x in stock_pass(module, batch)).backward()
    gradients = student.gradients(batch, squares)
    parameters = dict(module.named_parameters())
    assert gradients.keys() == student.weights.keys() == parameters.keys()
    for name, parameter in parameters.items():
        assert_close(gradients[name], parameter.grad)


def test_activations_leave_out_padding(folder_of):
    model = open_folder(folder_of("gpt2"))
    batch = batch_for(model)
    activations = model.activations(batch)
    expected = stock_pass(stock_module(folder_of("gpt2")).requires_grad_(False), batch)
    assert list(activations.states) == [f"hidden_states.{index}" for index in range(3)]
    for ours, theirs in zip(
        [*activations.outputs, *activations.states.values()], expected, strict=True
    ):
        assert len(ours) == batch["attention_mask"].sum()
        assert_close(ours, theirs)


def test_the_next_pass_uses_what_is_assigned(folder_of):
    model, name = open_folder(folder_of("vit")), "vit.encoder.layer.0.output.dense.weight"
    batch, student = batch_for(model), model.student([name, "classifier.bias"])
    before = model.run(batch)[0]
    assert student.gradients(
        batch, lambda activations: tf.reduce_sum(activations.states["hidden_states.1"])
    ).keys() == {name}
    student.weights[name].assign_add(tf.ones_like(student.weights[name]) * tf.range(40.0) / 9)
    student.weights[name].assign(-student.weights[name])
    expected = model.with_values({name: student.weights[name].numpy()}).run(batch)[0]
    assert_close(student.activations(batch).outputs[0], expected)
    assert not np.allclose(expected, before)
    np.testing.assert_array_equal(model.run(batch)[0], before)


@pytest.mark.parametrize("kind", ["llama", "t5"])
@pytest.mark.parametrize(("length", "positions"), [(30, 10), (300, 96)])
def test_a_large_vocabulary_gives_some_positions(folder_of, kind, length, positions):
    model = open_folder(folder_of(kind, vocab_size=1024))
    tokens = np.random.default_rng(0).integers(4, 1024, (2, length))
    batch = {"input_ids": tokens, "attention_mask": np.arange(length) < [[length], [length // 2]]}
    [some] = model.activations(batch).outputs
    every = model.run(batch)[0][batch["attention_mask"]]
    rows = abs(some.numpy()[:, None, :8] - every[:, :8]).max(2).argmin(1)
    assert_close(some, every[rows])
    assert len(set(rows)) == len(rows) < 2 * positions
    assert (rows < length).sum() == positions
    assert_close(model.student([]).activations(batch).outputs[0], some)


def test_a_tied_weight_that_is_stored_twice_is_not_trained(tmp_path):
    path = make_folder(tmp_path, "gpt2") / "model.safetensors"
    stored = {name: tensor.clone() for name, tensor in load_file(path).items()}
    save_file(stored | {"lm_head.weight": stored["transformer.wte.weight"].clone()}, path)
    trained = open_folder(tmp_path).student(names_in(tmp_path)).weights
    assert trained.keys() == stored.keys() - {"transformer.wte.weight"}
